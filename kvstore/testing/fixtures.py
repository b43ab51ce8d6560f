"""The pytest fixtures. pytest finds them by itself wherever kvstore is installed."""

from collections.abc import Iterator
from contextlib import ExitStack

import pytest

from kvstore.client import Client
from kvstore.testing.clusters import Cluster


@pytest.fixture(scope="session")
def _kvstore_spare() -> Iterator[list[tuple[Cluster, ExitStack]]]:
    """Holds the node for the next test, which starts while the present one runs."""
    spare = [_launched()]
    yield spare
    spare.pop()[1].close()


@pytest.fixture
def kvstore_url(_kvstore_spare: list[tuple[Cluster, ExitStack]]) -> Iterator[str]:
    """The URL of a new node, so that no key, lock or request id is left from an earlier test."""
    _kvstore_spare.append(_launched())
    running, stack = _kvstore_spare.pop(0)
    with stack:
        running.wait_until_ready()
        yield running.url


@pytest.fixture
def kvstore_client(kvstore_url: str) -> Iterator[Client]:
    """A client of the node at `kvstore_url`."""
    with Client(kvstore_url) as client:
        yield client


def _launched() -> tuple[Cluster, ExitStack]:
    with ExitStack() as stack:
        return Cluster(1, {}, stack), stack.pop_all()
