from contextlib import closing

import pytest

from tests.support import dynamodb


@pytest.fixture
def wire(cluster):
    with closing(dynamodb.Wire(cluster[0].url)) as connection:
        yield connection


@pytest.fixture
def db(cluster):
    with closing(dynamodb.client(cluster[1].url)) as client:
        yield client


@pytest.fixture
def new_table(wire):
    """Creates a table from the arguments of `definition`, and returns its name."""

    def create(*arguments, **more):
        names.append(
            wire.CreateTable(**dynamodb.definition(None, *arguments, **more))["TableDescription"]["TableName"]
        )
        return names[-1]

    names = []
    yield create
    for name in names:
        wire.DeleteTable(TableName=name)
