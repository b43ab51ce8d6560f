"""How long a node that stops waits for its requests."""

import time
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from kvstore.process import server


async def test_a_stall_does_not_prolong_the_wait_for_running_requests(monkeypatch):
    looks = []

    class StallingLoad:
        @property
        def requests(self):
            looks.append(time.sleep(server.FINISH_S))
            return 1

    monkeypatch.setattr(server, "FINISH_S", 0.2)
    node = SimpleNamespace(watches=Mock(), gossip=AsyncMock())
    await server._drain(node, StallingLoad(), Mock(), notice_s=0)
    assert len(looks) <= 1
