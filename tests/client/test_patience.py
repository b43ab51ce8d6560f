"""How long the client waits for a slow request, while it has another node to try."""

import pytest

from kvstore.client.operations import Operations
from kvstore.client.routing import QUICK_TIMEOUT_S, SLOW_TIMEOUT_S, Router
from kvstore.client.steps import Reply


def patience_s(call, arguments):
    router = Router(["http://a", "http://b"], dict, follow_ring=False, timeout_s=2)
    steps = getattr(Operations(router, 0, {}), call)(**arguments)
    send = next(steps)
    if send.request.target == "/healthz":
        send = steps.send(Reply(send.url, 200, {}, b""))
    return send.timeout_s


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("create_snapshot", {"temporary": True}),
        ("export_page", {}),
        ("export_page", {"consistent": True}),
        ("keys_page", {"consistent": True}),
        ("items_page", {"consistent": True}),
    ],
)
def test_a_request_that_takes_a_snapshot_is_waited_for(call, arguments):
    assert patience_s(call, arguments) == SLOW_TIMEOUT_S


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("keys_page", {}),
        ("keys_page", {"consistent": True, "cursor": "next"}),
        ("export_page", {"cursor": "next"}),
        ("export_page", {"snapshot": "daily"}),
        ("export_page", {"consistent": False}),
    ],
)
def test_any_other_page_soon_goes_to_the_next_node(call, arguments):
    assert patience_s(call, arguments) == QUICK_TIMEOUT_S
