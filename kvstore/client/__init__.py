"""The Python client. `operations` decides what to send; `clients` sends it, with or without asyncio."""

from kvstore.client.clients import AsyncClient, Client
from kvstore.client.errors import (
    AccessDenied,
    AlreadyCommitted,
    BatchError,
    ConditionFailed,
    CursorExpired,
    Error,
    LeaseLost,
    OutcomeUnknown,
    Rejected,
    Siblings,
    TooManySiblings,
    TransactionConflict,
    Unavailable,
)
from kvstore.client.leases import Lease
from kvstore.client.models import NO_CONTEXT, Entry, Event, Reading, Record, Sibling, Written
from kvstore.client.tx import AsyncTransaction, Transaction

__all__ = [
    "NO_CONTEXT",
    "AccessDenied",
    "AlreadyCommitted",
    "AsyncClient",
    "AsyncTransaction",
    "BatchError",
    "Client",
    "ConditionFailed",
    "CursorExpired",
    "Entry",
    "Error",
    "Event",
    "Lease",
    "LeaseLost",
    "OutcomeUnknown",
    "Reading",
    "Record",
    "Rejected",
    "Sibling",
    "Siblings",
    "TooManySiblings",
    "Transaction",
    "TransactionConflict",
    "Unavailable",
    "Written",
]
