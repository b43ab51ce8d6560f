"""A shopping cart that many devices change at once, with no lock and no lost item.

Concurrent writes come back as siblings, and the application merges them. A plain union of items would
bring removed ones back. So each addition gets an id, and a removal records the ids that it saw.

Start `kvstore dev`, then run `python examples/shopping_cart.py [URL]`.
"""

import json
import sys
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import kvstore

Additions = dict[str, str | None]  # Each addition's id, with its item or None once it is removed.


def merge(siblings: list[bytes]) -> str:
    merged: Additions = {}
    for sibling in siblings:
        for addition, item in json.loads(sibling).items():
            if item is None or addition not in merged:
                merged[addition] = item
    return json.dumps(merged)


class Cart:
    def __init__(self, client: kvstore.Client, name: str) -> None:
        self._client = client
        self._key = f"cart/{name}"

    def add(self, item: str) -> None:
        addition = uuid.uuid4().hex

        def added(value: bytes | None) -> str:
            return json.dumps(json.loads(value or "{}") | {addition: item})

        self._client.update(self._key, added, merge=merge, content_type="application/json")

    def remove(self, item: str) -> None:
        def removed(value: bytes | None) -> str:
            additions: Additions = json.loads(value or "{}")
            return json.dumps({addition: None if it == item else it for addition, it in additions.items()})

        self._client.update(self._key, removed, merge=merge, content_type="application/json")

    def items(self) -> Counter[str]:
        siblings = self._client.read(self._key).siblings
        additions: Additions = json.loads(merge([sibling.value for sibling in siblings]))
        return Counter(item for item in additions.values() if item is not None)

    def check_out(self) -> Counter[str]:
        """Returns the order. An item that is added meanwhile is in it, or stays in the cart."""
        ordered: Additions = {}

        def emptied(value: bytes | None) -> str:
            nonlocal ordered
            ordered = json.loads(value or "{}")
            return json.dumps(dict.fromkeys(ordered))

        self._client.update(self._key, emptied, merge=merge, content_type="application/json")
        return Counter(item for item in ordered.values() if item is not None)


def main(url: str = "http://127.0.0.1:7001") -> None:
    # A write with a context loses nothing by being sloppy, and succeeds with most of its owners down.
    with kvstore.Client(url, strict=False) as client, ThreadPoolExecutor(8) as devices:
        cart = Cart(client, uuid.uuid4().hex)
        cart.add("cake")
        changes = [devices.submit(cart.add, item) for item in ["apple", "bread", "milk"] * 5]
        changes.append(devices.submit(cart.remove, "cake"))
        for change in changes:
            change.result()
        for item, count in sorted(cart.check_out().items()):
            print(count, item)


if __name__ == "__main__":
    main(*sys.argv[1:])
