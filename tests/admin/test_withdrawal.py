"""A token that is withdrawn does no more, also in a request that it had begun."""

import pytest

from tests.support.processes import Cluster, connect, request_head


def tokens(*values):
    return "".join(f'[[token]]\nvalue = "{value}"\nrole = "admin"\n' for value in values)


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    file = tmp_path_factory.mktemp("withdrawal") / "tokens"
    file.write_text(tokens("kept"))
    with Cluster(file.parent, 1, ["--tokens-file", file], headers={"Authorization": "Bearer kept"}) as nodes:
        yield nodes[0], file


@pytest.mark.parametrize(("method", "target"), [("PUT", "/v1/kv/k"), ("POST", "/v1/admin/repair")])
@pytest.mark.parametrize(("token", "status"), [("withdrawn", b" 403 "), ("kept", b" 20")])
def test_a_body_that_comes_after_a_reload_needs_the_token_still(lone, method, target, token, status):
    node, file = lone
    file.write_text(tokens("kept", "withdrawn"))
    node.reload()
    headers = [f"Authorization: Bearer {token}", "Content-Length: 2", "Expect: 100-continue"]
    with connect(node) as connection, connection.makefile("rb") as answers:
        connection.sendall(request_head(method, target, *headers))
        assert b" 100 " in answers.readline() + answers.readline()
        file.write_text(tokens("kept"))
        node.reload()
        connection.sendall(b"{}")
        assert status in answers.readline()
