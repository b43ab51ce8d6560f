"""Login sessions that expire by themselves.

Start `kvstore dev`, then run `python examples/session_store.py [URL]`.
"""

import hashlib
import json
import secrets
import sys
import time

import kvstore


class Sessions:
    def __init__(self, client: kvstore.Client, lifetime_s: int) -> None:
        self._client = client
        self._lifetime_s = lifetime_s

    def log_in(self, user: str) -> str:
        """Returns the session's id, for a cookie."""
        session_id = secrets.token_urlsafe()
        self._client.put(
            _key(session_id),
            json.dumps({"user": user}),
            content_type="application/json",
            ttl=self._lifetime_s,
        )
        return session_id

    def user(self, session_id: str) -> str | None:
        entry = self._client.get(_key(session_id))
        return entry.json()["user"] if entry else None

    def log_out(self, session_id: str) -> None:
        self._client.delete(_key(session_id))


def _key(session_id: str) -> str:
    """Hashed, so that a listing or an export gives nobody a way to log in."""
    return f"session/{hashlib.sha256(session_id.encode()).hexdigest()}"


def main(url: str = "http://127.0.0.1:7001") -> None:
    with kvstore.Client(url) as client:
        sessions = Sessions(client, lifetime_s=3600)
        ada = sessions.log_in("ada")
        print("logged in:", sessions.user(ada))
        sessions.log_out(ada)
        print("logged out:", sessions.user(ada))

        grace = Sessions(client, lifetime_s=1).log_in("grace")
        time.sleep(1.1)
        print("expired:", sessions.user(grace))


if __name__ == "__main__":
    main(*sys.argv[1:])
