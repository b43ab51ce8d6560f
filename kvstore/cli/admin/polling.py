"""Follows the cluster's status while a command waits for it."""

import time
from collections.abc import Iterator

import msgspec

from kvstore.cli.connection import Connection
from kvstore.cli.output import ProgressBar, size_text, time_text
from kvstore.client import Client, Error, Unavailable
from kvstore.model.status import Move, Status

POLL_S = 0.25
ANSWER_TIMEOUT_S = 3.0
SILENCE_MAX_S = 60.0


def status_from(client: Client) -> Status:
    try:
        return msgspec.convert(client.status(), Status)
    except msgspec.ValidationError as error:
        raise Error(f"the status is not a kvstore node's: {error}", "bad_answer") from error


def polls(timeout_s: float) -> Iterator[float]:
    """Paces a loop that runs at least once, giving it the seconds that are left."""
    deadline = time.monotonic() + timeout_s
    yield timeout_s
    while (left_s := deadline - time.monotonic()) > 0:
        time.sleep(min(POLL_S, left_s))
        yield left_s


def statuses(connection: Connection, first: Status, timeout_s: float) -> Iterator[Status]:
    """Polls the status from any member, since the first one may stop, or be the one that leaves."""
    scheme = connection.urls[0].partition(":")[0]
    advertised = [f"{scheme}://{member.address}" for member in first.members]
    urls = list(dict.fromkeys([*connection.urls, *advertised]))
    heard_at = time.monotonic()
    for _ in polls(timeout_s):
        if status := _best_status(connection, urls, first.cluster_id):
            heard_at = time.monotonic()
            yield status
        elif time.monotonic() - heard_at > SILENCE_MAX_S:
            raise Unavailable("no member answers any more; the work goes on when they return")


def _best_status(connection: Connection, urls: list[str], cluster_id: str | None) -> Status | None:
    """A node that has left is believed only if no member answers. Moves the URL that served to the front."""
    outsider = None
    for url in urls:
        try:
            with connection.client(url, timeout_s=ANSWER_TIMEOUT_S) as client:
                status = status_from(client)
        except Error:
            continue
        if status.cluster_id != cluster_id:
            continue
        if status.member(status.node):
            urls.insert(0, urls.pop(urls.index(url)))
            return status
        outsider = status
    return outsider


def move_text(move: Move) -> str:
    left = "time left unknown" if move.eta_s is None else f"{time_text(move.eta_s)} left"
    done, total, rate = map(size_text, (move.bytes_done, move.bytes_total, move.bytes_per_s))
    return f"{done} of {total} at {rate}/s, {left}"


def show_move(progress: ProgressBar, status: Status) -> None:
    if move := status.move:
        fraction = min(1, move.bytes_done / move.bytes_total) if move.bytes_total else None
        progress.show(fraction, move_text(move), move.last_error)
    else:
        progress.show(None, "waiting for the cluster to settle", next(iter(status.warnings), None))
