"""The keys that the store keeps for itself. No client's key can begin with a control character."""

LEDGER_MARK = 1  # The first byte of the keys that say what has become of transactions.
FIRST_PLAIN_KEY = b" "


def is_ledger(key: bytes) -> bool:
    return key[0] == LEDGER_MARK
