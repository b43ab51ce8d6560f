import os

import pytest
from hypothesis import settings

from tests.support.processes import Cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Three real nodes that tests share, so they must use keys of their own and harm no node."""
    with Cluster(tmp_path_factory.mktemp("shared")) as running:
        yield running


@pytest.fixture(scope="session")
def missing():
    """Call this when a tool is absent: it skips the test, except in CI, where that is a failure."""
    return pytest.fail if os.environ.get("CI") else pytest.skip
