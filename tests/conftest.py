import os
import signal

import pytest
from hypothesis import settings

from kvstore.healing.anti_entropy import AntiEntropy
from kvstore.healing.handoff import Handoff
from kvstore.replication.reads import Reader
from tests.support.processes import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# nohup and a shell's & ignore these. A test's processes would inherit that, but they inherit no handler.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Three real nodes that tests share, so they must use keys of their own and harm no node."""
    with Cluster(tmp_path_factory.mktemp("shared")) as running:
        yield running


@pytest.fixture(scope="session")
def missing():
    """Call this when a tool is absent: it skips the test, except in CI, where that is a failure."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


async def idle(*_):
    pass


@pytest.fixture
def healing_only_by(monkeypatch):
    """Switches off the ways of healing that are not named, since they hide each other's bugs."""

    def keep(*kept):
        ways = {
            "hints": (Handoff, "run", idle),
            "read repair": (Reader, "_repair", lambda *_: None),
            "anti-entropy": (AntiEntropy, "run", idle),
        }
        monkeypatch.undo()
        for way in ways.keys() - kept:
            monkeypatch.setattr(*ways[way])

    return keep
