import shutil

import pytest

from tests.support.processes import Cluster


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with Cluster(
        tmp_path_factory.mktemp("memcached"), flags=["--max-value", "1MiB"], memcached=True
    ) as running:
        yield running


@pytest.fixture
def needs(missing):
    return lambda program: shutil.which(program) or missing(f"needs {program}")
