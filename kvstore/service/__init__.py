"""The one door to the store. A front hands `Service` typed requests, and gets typed results or problems.

`service` admits a request, `keys` checks it against the limits and the grant, and the layers below run it.
The types of those layers that a front meets are named here, so that it imports nothing from below.
"""

from kvstore.listing.pages import KeyPage, Listing
from kvstore.replication.quorum import ALL, MAJORITY
from kvstore.replication.reads import Allowance, Reading
from kvstore.replication.writes import Written
from kvstore.service.service import Service
from kvstore.snapshots.restoring import Changes
from kvstore.snapshots.schedule import Interval, KeptCount, Schedule
from kvstore.snapshots.snapshot import Snapshot
from kvstore.transactions.transaction import Decision
from kvstore.watch.channels import Event
from kvstore.watch.stream import Update

__all__ = [
    "ALL",
    "MAJORITY",
    "Allowance",
    "Changes",
    "Decision",
    "Event",
    "Interval",
    "KeptCount",
    "KeyPage",
    "Listing",
    "Reading",
    "Schedule",
    "Service",
    "Snapshot",
    "Update",
    "Written",
]
