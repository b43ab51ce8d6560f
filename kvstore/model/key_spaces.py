"""The keys that the store keeps for itself. No client's key can begin with a control character."""

from cluster.placement.ring import GROUP_MARK

# The first byte of a key.
LEDGER_MARK = 1  # It says what has become of a transaction.
TABLE_MARK = GROUP_MARK[0]  # It holds an item of a table, or a row of an index.
CATALOG_MARK = 3  # It holds a table's definition.
SNAPSHOT_MARK = 4  # It says which members keep a snapshot.
SCHEDULE_MARK = 5  # It holds the schedule of snapshots.
FIRST_PLAIN_MARK = ord(" ")

FIRST_PLAIN_KEY = bytes([FIRST_PLAIN_MARK])
LOCK_PREFIX = "locks/"  # Of the plain keys that clients take as locks.


def is_ledger(key: bytes) -> bool:
    return key[0] == LEDGER_MARK


def is_in_a_table(key: bytes) -> bool:
    return key[0] == TABLE_MARK


def is_hidden(key: bytes) -> bool:
    """Whether no request for plain keys may see it."""
    return key[0] < FIRST_PLAIN_MARK
