"""Puts the parts of this package together."""

from cluster.moves.pacing import Pacer
from cluster.ports import Offload
from cluster.tasks import Tasks
from kvstore.atomic.acceptor import Acceptor
from kvstore.snapshots import keeping, schedule
from kvstore.snapshots.catalog import SnapshotCatalog
from kvstore.snapshots.committing import OpenProposals
from kvstore.snapshots.drafts import Drafts
from kvstore.snapshots.merging import Merger
from kvstore.snapshots.pausing import Pause
from kvstore.snapshots.serving import SnapshotServer
from kvstore.snapshots.taking import Taker
from kvstore.storage.damage import Damage
from kvstore.storage.disk import Disk
from kvstore.storage.hints import Hints
from kvstore.storage.records import Records
from kvstore.storage.store import Store
from kvstore.tables.registers import Registers


class Snapshots:
    def __init__(
        self,
        registers: Registers,
        acceptor: Acceptor,
        disk: Disk,
        store: Store,
        records: Records,
        damage: Damage,
        hints: Hints,
        pacer: Pacer,
        offload: Offload,
        tasks: Tasks,
    ) -> None:
        mesh, self._tasks = registers.mesh, tasks
        pause = Pause(mesh.peers, registers.stats, registers.timeout_s)
        proposals = OpenProposals(registers, acceptor, records, damage)
        self.drafts = drafts = Drafts(
            mesh, disk, store, records, damage, hints, pause, proposals, registers.rng
        )
        Merger(mesh, drafts, pacer, tasks)
        SnapshotServer(mesh, disk.checkpoints)
        self.catalog = catalog = SnapshotCatalog(registers)
        self.taker = Taker(registers, catalog, offload)
        self.keeper = keeping.Keeper(mesh, catalog, drafts)
        self.scheduler = schedule.Scheduler(registers, catalog, self.taker, records)

    def start(self) -> None:
        self._tasks.every(keeping.TICK_S, self.keeper.tick)
        self._tasks.every(schedule.TICK_S, self.scheduler.tick)
