import pytest

from kvstore import Client


@pytest.fixture
def client(cluster):
    with Client(cluster[0].url) as connected:
        yield connected


@pytest.fixture
def key(request):
    return f"client/{request.node.name}"
