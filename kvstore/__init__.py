"""A Dynamo-style key-value store. Applications need only the names here; `kvstore.Client` is the start."""

from importlib import import_module
from typing import TYPE_CHECKING

from kvstore.system.release import VERSION as __version__

if TYPE_CHECKING:
    from kvstore.client import *  # noqa: F403 (its `__all__` names them)
else:

    def __getattr__(name):
        # On first use, because a node imports this package too and has no need of an HTTP client.
        if name == "testing":
            return import_module("kvstore.testing")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("kvstore.client"), name)

    def __dir__():
        return __all__


__all__ = [  # noqa: F405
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
    "__version__",
]
