"""A local copy of feature flags that keeps itself current, so that a check costs no request.

Start `kvstore dev`, then run `python examples/feature_flags.py [URL]`.
"""

import sys
import threading
from contextlib import suppress

import kvstore

PREFIX = "flags/"


class Flags:
    def __init__(self, client: kvstore.Client) -> None:
        self._client = client
        self._flags: dict[str, bytes] | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._follow, daemon=True).start()

    def is_on(self, name: str) -> bool:
        """During an outage, it goes by the last state that it saw."""
        return (self._flags or {}).get(name) == b"on"

    def wait_for(self, name: str, on: bool) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._flags is not None and self.is_on(name) == on, 10)

    def _follow(self) -> None:
        while True:
            flags: dict[str, bytes] = {}  # The old copy serves until this one is whole.
            with suppress(kvstore.CursorExpired, kvstore.Unavailable):
                for event in self._client.watch(PREFIX, initial=True):
                    with self._changed:
                        if event.type == "ready":
                            self._flags = flags
                        elif event.value is None:
                            flags.pop(event.key.removeprefix(PREFIX), None)
                        else:
                            flags[event.key.removeprefix(PREFIX)] = event.value
                        self._changed.notify_all()


def main(url: str = "http://127.0.0.1:7001") -> None:
    with kvstore.Client(url) as client:
        client.put(f"{PREFIX}search", "on")
        flags = Flags(client)
        print("loaded:", flags.wait_for("search", on=True))

        client.delete(f"{PREFIX}search")
        print("removed:", flags.wait_for("search", on=False))

        client.put(f"{PREFIX}sale", "on", ttl=4)
        print("sale began:", flags.wait_for("sale", on=True))
        print("sale expired:", flags.wait_for("sale", on=False))


if __name__ == "__main__":
    main(*sys.argv[1:])
