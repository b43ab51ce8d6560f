import pytest

from kvstore.node.handoff import Handoff
from kvstore.node.reads import Reader
from kvstore.node.repair import AntiEntropy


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
