"""Clients of the DynamoDB API: a bank, writers of indexed attributes, and one that changes definitions.

They use boto3 with its own repeats. Each attempt goes to any member.
"""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from random import Random

from botocore.exceptions import BotoCoreError, ClientError

from tests.support import dynamodb
from tests.support.dynamodb import N, S, all_pages, attribute_definitions, definition, index
from tests.support.processes import wait_until

ACCOUNTS, OPENING = [f"account/{number}" for number in range(10)], 100
PAUSE_S = 0.2
WRITES_PER_ITEM = 4
BANK = definition(
    "bank",
    types={"balance": "N"},
    GlobalSecondaryIndexes=[index("by_balance", "balance", projection="KEYS_ONLY")],
)
THINGS = definition(
    "things",
    ("pk", "sk"),
    GlobalSecondaryIndexes=[index("by_colour", "colour")],
    LocalSecondaryIndexes=[index("local", "pk", "colour")],
)
FAILURES = (BotoCoreError, ClientError)
FROM_FAULTS = {
    "ServiceUnavailable",
    "InternalServerError",
    "ThrottlingException",
    "OutcomeUnknownException",
    "TransactionInProgressException",
}


class TableClients:
    """They run for the length of a `with` block. `urls` gives the present members."""

    def __init__(self, urls, seed, copies):
        self._urls, self._rng = urls, Random(seed)
        self._jobs = [self._transfer, self._recolour] * copies + [self._redefine]
        self._ending = threading.Event()
        self._transfers, self._colours, self._found, self._names = {}, {}, [], count()
        self.counts = Counter()

    def __enter__(self):
        with self._client() as db:
            db.create_table(**BANK)
            db.create_table(**THINGS)
            for account in ACCOUNTS:
                db.put_item(TableName="bank", Item={"pk": S(account), "balance": N(OPENING)})
        self._threads = ThreadPoolExecutor(len(self._jobs))
        self._running = [
            self._threads.submit(self._repeat, job, self._client(), Random(self._rng.random()))
            for job in self._jobs
        ]
        return self

    def __exit__(self, *_):
        self._ending.set()
        self._threads.shutdown()
        for job in self._running:
            job.result()

    def has_served(self):
        return all(self.counts[it] for it in ("committed", "audited", "queries checked", "tables made anew"))

    def violations(self):
        """Call it once the cluster has healed, and no request is running."""
        with self._client() as db:
            wait_until(lambda: "CREATING" not in _indexes(db, "things").values(), 120, "an index to be built")
            bank, things = (all_pages(db.scan, TableName=name) for name in ("bank", "things"))
            self._check_the_books({item["pk"]["S"]: item for item in bank})
            held = {item["sk"]["S"]: item.get("colour", S(None))["S"] for item in things}
            for name, allowed in self._colours.items():
                self._expect(held.get(name) in allowed, f"lost: {name} is {held.get(name)}, not in {allowed}")
            for table, items, key in (("bank", bank, "balance"), ("things", things, "colour")):
                for name in _indexes(db, table):
                    rows = all_pages(db.scan, TableName=table, IndexName=name)
                    implied = [item for item in items if key in item]
                    self._expect(sorted(map(_text, rows)) == sorted(map(_text, implied)), f"diverged: {name}")
                    self.counts["rows compared"] += len(rows)
        return self._found

    def _client(self):
        def aim(request, **_):
            request.url = self._rng.choice(self._urls())

        db = dynamodb.client(self._urls()[0], connect_timeout=1, read_timeout=2)
        db.meta.events.register("before-send.dynamodb", aim)
        return closing(db)

    def _repeat(self, job, client, rng):
        with client as db:
            while not self._ending.wait(rng.expovariate(1 / PAUSE_S)):
                try:
                    job(db, rng)
                except FAILURES as failure:
                    self.counts["failed"] += 1
                    if isinstance(failure, ClientError):
                        self._expect(failure.response["Error"]["Code"] in FROM_FAULTS, f"refused: {failure}")

    def _expect(self, holds, violation):
        if not holds:
            self._found.append(violation)

    def _transfer(self, db, rng):
        """Each also counts up a receipt of its own, which tells how often it has taken effect."""
        if rng.random() < 0.25:
            reads = [{"Get": {"TableName": "bank", "Key": {"pk": S(it)}}} for it in ACCOUNTS]
            seen = [_number(it["Item"]) for it in db.transact_get_items(TransactItems=reads)["Responses"]]
            self._expect(
                sum(seen) == OPENING * len(ACCOUNTS) and min(seen) >= 0, f"torn: an audit saw {seen}"
            )
            self.counts["audited"] += 1
            return
        (source, target), amount, receipt = (
            rng.sample(ACCOUNTS, 2),
            rng.randint(1, 60),
            str(next(self._names)),
        )
        steps = [
            _add(source, "balance", -amount),
            _add(target, "balance", amount),
            _add(receipt, "times_", 1),
        ]
        steps[0]["Update"]["ConditionExpression"] = "balance >= :least"
        steps[0]["Update"]["ExpressionAttributeValues"][":least"] = N(amount)
        self._transfers[receipt] = (source, target, amount, "unknown")
        outcome = "refused"
        with suppress(db.exceptions.TransactionCanceledException):
            db.transact_write_items(TransactItems=steps)
            outcome = "committed"
        self._transfers[receipt] = (source, target, amount, outcome)
        self.counts[outcome] += 1

    def _check_the_books(self, items):
        expected = Counter(dict.fromkeys(ACCOUNTS, OPENING))
        for name, (source, target, amount, outcome) in self._transfers.items():
            times = _number(items[name], "times_") if name in items else 0
            allowed = {"committed": [1], "unknown": [0, 1], "refused": [0]}[outcome]
            self._expect(
                times in allowed, f"miscounted: {name} was {outcome}, and took effect {times} time(s)"
            )
            expected.update({source: -amount * times, target: amount * times})
        held = {name: _number(items[name]) for name in ACCOUNTS}
        self._expect(held == dict(expected), f"miscounted: the accounts hold {held}, not {dict(expected)}")

    def _recolour(self, db, rng):
        """An item has one writer, which leaves it after a failure, since that may take effect at any time."""
        name, old = str(next(self._names)), None
        key, self._colours[name] = {"pk": S(str(rng.randrange(20))), "sk": S(name)}, {None}
        for turn in range(WRITES_PER_ITEM):
            new = None if old and rng.random() < 0.2 else f"{name}/{turn}"
            self._colours[name].add(new)
            _write_colour(db, rng, key, new)
            self._colours[name] = {new}
            for colour in filter(None, (new, old)):
                shown = _query(db, rng.choice(["by_colour", "local"]), key, colour)
                wanted = [key | {"colour": S(new)}] if colour == new else []
                self._expect(shown == wanted, f"behind: {name} is {new}, and {colour} shows {shown}")
                self.counts["queries checked"] += 1
            old = new

    def _redefine(self, db, rng):
        name = f"brief{next(self._names)}"
        db.create_table(**definition(name))
        db.put_item(TableName=name, Item={"pk": S("old")})
        db.delete_table(TableName=name)
        db.create_table(**definition(name))
        self._expect(not db.scan(TableName=name)["Items"], f"revived: {name} has an item of its namesake")
        db.delete_table(TableName=name)
        self.counts["tables made anew"] += 1
        # An earlier change that failed may take effect meanwhile.
        with suppress(db.exceptions.ResourceNotFoundException, db.exceptions.LimitExceededException):
            self._add_or_drop_an_index(db, rng)
        self._ending.wait(10 * PAUSE_S)

    def _add_or_drop_an_index(self, db, rng):
        added = {name: status for name, status in _indexes(db, "things").items() if name.startswith("added")}
        if not added:
            db.update_table(
                TableName="things",
                AttributeDefinitions=attribute_definitions({"colour": "S", "sk": "S"}),
                GlobalSecondaryIndexUpdates=[{"Create": index(f"added{next(self._names)}", "colour", "sk")}],
            )
            self.counts["indexes added"] += 1
        elif "CREATING" not in added.values() and rng.random() < 0.2:
            db.update_table(
                TableName="things", GlobalSecondaryIndexUpdates=[{"Delete": {"IndexName": min(added)}}]
            )


def _add(name, attribute, amount):
    update = {
        "UpdateExpression": f"ADD {attribute} :amount",
        "ExpressionAttributeValues": {":amount": N(amount)},
    }
    return {"Update": {"TableName": "bank", "Key": {"pk": S(name)}, **update}}


def _write_colour(db, rng, key, colour):
    kind, part = ("Put", {"Item": key | {"colour": S(colour)}}) if colour else ("Delete", {"Key": key})
    match rng.choice(["alone", "batch", "transaction"]):
        case "alone":
            (db.put_item if colour else db.delete_item)(TableName="things", **part)
        case "transaction":
            db.transact_write_items(TransactItems=[{kind: {"TableName": "things", **part}}])
        case "batch":
            assert not db.batch_write_item(RequestItems={"things": [{f"{kind}Request": part}]})[
                "UnprocessedItems"
            ]


def _query(db, index_name, key, colour):
    wanted = {"colour": S(colour)} | ({"pk": key["pk"]} if index_name == "local" else {})
    conditions = {
        name: {"ComparisonOperator": "EQ", "AttributeValueList": [it]} for name, it in wanted.items()
    }
    return all_pages(db.query, TableName="things", IndexName=index_name, KeyConditions=conditions)


def _indexes(db, name):
    table = db.describe_table(TableName=name)["Table"]
    indexes = table.get("GlobalSecondaryIndexes", []) + table.get("LocalSecondaryIndexes", [])
    return {it["IndexName"]: it.get("IndexStatus") for it in indexes}


def _number(item, attribute="balance"):
    return int(item[attribute]["N"])


def _text(item):
    return str(sorted(item.items()))
