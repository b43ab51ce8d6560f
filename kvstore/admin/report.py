"""What each member says of itself, for the status."""

import msgspec

from cluster.moves.rebalancer import Progress
from cluster.placement.ring import NodeId
from cluster.rpc.methods import Message, Method
from kvstore.model.status import DamageStatus, TransactionStatus

Concern = tuple[str, str]  # A warning's code, and what follows the member's name in its text.

REPORT = Method("report", Message, bytes, timeout_s=0.5)  # A `Report`.


class Report(msgspec.Struct, kw_only=True):
    """What a member tells the others about itself. It is encoded by field name, so fields can be added."""

    version: str = ""
    epoch: int = 0
    keys: int = 0
    stored_bytes: int = 0
    hints: list[tuple[NodeId, int]] = []
    holds_only_its_own: bool = True
    problem: str | None = None
    progress: Progress | None = None
    repair_peers_left: int = 0
    catching_up: bool = False
    repaired_records: int = 0
    requests_per_s: float = 0
    replica_operations_per_s: float = 0
    hot_keys: list[tuple[bytes, float]] = []
    level: int = 1
    scrubbing: bool = False
    damage: DamageStatus | None = None
    split_warning: str | None = None
    snapshots: int = 0
    share_indexed: float = 0
    concerns: list[Concern] = []
    settings: dict[str, str] = {}  # Those that should be the same on every member.
    refusals: dict[str, str] = {}  # By address: why it cannot link to it.
    sync_s: float | None = None
    loop_lag_s: float | None = None
    pings_s: dict[NodeId, float] = {}
    transactions: TransactionStatus = TransactionStatus()
