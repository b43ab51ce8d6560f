"""Four jobs that need atomic operations, and a leader election. Each is tried by many threads at once.

Start `kvstore dev`, then run `python examples/coordination.py [URL]`.
"""

import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import kvstore


def sell_one(client: kvstore.Client, product: str) -> bool:
    try:
        client.increment(f"stock/{product}", -1, min=0)
    except kvstore.ConditionFailed:
        return False
    return True


def is_first_attempt(client: kvstore.Client, payment_id: str) -> bool:
    """An idempotency key. On `OutcomeUnknown`, ask the payment provider before charging."""
    try:
        client.put(f"payment/{payment_id}", "started", if_absent=True, ttl=24 * 3600)
    except kvstore.ConditionFailed:
        return False
    return True


def may_proceed(client: kvstore.Client, user: str, per_minute: int) -> bool:
    """A rate limit. The window opens with the user's first request."""
    try:
        client.increment(f"rate/{user}", max=per_minute, ttl=60)
    except kvstore.ConditionFailed:
        return False
    return True


def user_of(client: kvstore.Client, session_id: str) -> str | None:
    """A sliding session. Unlike a read and a put, a touch cannot bring it back after a log-out."""
    session = client.touch(f"session/{session_id}", ttl=1800)
    return session.text if session else None


def lead(client: kvstore.Client, group: str, work: Callable[[int], bool]) -> None:
    """Wait to become the leader, then work until that is over or `work` returns False."""
    with client.lock(f"leader/{group}", ttl=10, wait=None) as lease:
        while not lease.lost and work(lease.token):
            pass


def main(url: str = "http://127.0.0.1:7001") -> None:
    name = secrets.token_hex(4)
    with kvstore.Client(url) as client, ThreadPoolExecutor(12) as pool:

        def successes(count: int, attempt: Callable[[], object]) -> int:
            return sum(map(bool, pool.map(lambda _: attempt(), range(count))))

        client.put(f"stock/{name}", "10")
        print("sold:", successes(45, lambda: sell_one(client, name)))
        print("charged:", successes(20, lambda: is_first_attempt(client, name)))
        print("let through:", successes(60, lambda: may_proceed(client, name, 20)))

        client.put(f"session/{name}", "ada", ttl=1800)
        visits = pool.map(lambda _: user_of(client, name), range(50))
        client.delete(f"session/{name}")
        list(visits)
        print("after the log-out:", user_of(client, name))

        terms: list[int] = []

        def work(token: int) -> bool:
            terms.append(token)
            time.sleep(0.05)
            terms.append(token)
            return False

        successes(3, lambda: lead(client, name, work))
        print("leaders, one at a time:", len(set(terms)), terms == sorted(terms))


if __name__ == "__main__":
    main(*sys.argv[1:])
