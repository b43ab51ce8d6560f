"""The signals that a node obeys, from before it has loaded its code until its process has ended.

The event loop's own handlers exist only while it runs, and outside that time a signal would kill the node.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP = (signal.SIGTERM, signal.SIGINT)
RELOAD = (signal.SIGHUP,)

_pending: set[int] = set()


def hold() -> None:
    """From now on, keep each signal until `take` or `calling` asks for it."""
    for number in (*STOP, *RELOAD):
        signal.signal(number, _keep)


def take(numbers: tuple[signal.Signals, ...]) -> bool:
    """Whether one of these signals was kept. It is then forgotten."""
    came = _pending.intersection(numbers)
    _pending.difference_update(came)
    return bool(came)


@contextmanager
def calling(numbers: tuple[signal.Signals, ...], action: Callable[[], object]) -> Iterator[None]:
    """`action` runs at once for a signal that was kept, and later between any two lines of the program."""
    for number in numbers:
        signal.signal(number, lambda *_: action())
    try:
        if take(numbers):
            action()
        yield
    finally:
        for number in numbers:
            signal.signal(number, _keep)


def ignore() -> None:
    """For the end of the process, since Python removes its handlers well before it exits."""
    for number in (*STOP, *RELOAD):
        signal.signal(number, signal.SIG_IGN)


def _keep(number: int, _: object) -> None:
    _pending.add(number)
