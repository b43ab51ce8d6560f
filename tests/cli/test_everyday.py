import pytest

from tests.support.processes import kvstore


@pytest.mark.parametrize("command", [[], ["get"], ["node"], ["ring"], ["ring", "plan"]], ids=" ".join)
def test_the_help_has_a_short_flag_and_gives_switches_no_type(command):
    done = kvstore(*command, "-h")
    assert (done.returncode, b"--help" in done.stdout, b"<bool>" in done.stdout) == (0, True, False)
