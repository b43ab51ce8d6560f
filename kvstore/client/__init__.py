"""The Python client. `operations` decides what to send; `clients` sends it, with or without asyncio."""

from kvstore.client.clients import AsyncClient, Client
from kvstore.client.errors import (
    AccessDenied,
    BatchError,
    ConditionFailed,
    CursorExpired,
    Error,
    OutcomeUnknown,
    Rejected,
    Siblings,
    TooManySiblings,
    Unavailable,
)
from kvstore.client.locks import Lease
from kvstore.client.models import NO_CONTEXT, Entry, Event, Reading, Record, Sibling, Written

__all__ = [
    "NO_CONTEXT",
    "AccessDenied",
    "AsyncClient",
    "BatchError",
    "Client",
    "ConditionFailed",
    "CursorExpired",
    "Entry",
    "Error",
    "Event",
    "Lease",
    "OutcomeUnknown",
    "Reading",
    "Record",
    "Rejected",
    "Sibling",
    "Siblings",
    "TooManySiblings",
    "Unavailable",
    "Written",
]
