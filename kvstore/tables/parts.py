"""Puts the parts of this package together."""

from cluster.tasks import Tasks
from kvstore.storage.records import Records
from kvstore.storage.store import Store
from kvstore.tables.batches import Batches
from kvstore.tables.catalog import Catalog
from kvstore.tables.census import Census
from kvstore.tables.holdings import Holdings
from kvstore.tables.pauses import TICK_S, Pauses
from kvstore.tables.reads import ItemReader
from kvstore.tables.registers import Registers
from kvstore.tables.transactions import ItemTransactions
from kvstore.tables.upkeep import Upkeep
from kvstore.tables.writes import ItemWriter
from kvstore.transactions.coordinator import Coordinator


class Tables:
    def __init__(
        self, registers: Registers, coordinator: Coordinator, store: Store, records: Records, tasks: Tasks
    ) -> None:
        self.registers = registers
        self.catalog = catalog = Catalog(registers)
        self.holdings = holdings = Holdings(store, records)
        self.census = Census(registers.mesh, holdings)
        self.writer = writer = ItemWriter(registers, catalog)
        self.reader = reader = ItemReader(registers, catalog, writer)
        self.batches = Batches(catalog, reader, writer)
        self.transactions = ItemTransactions(registers, catalog, coordinator, reader, writer)
        self.upkeep = Upkeep(registers, catalog, writer, holdings, records, tasks)
        self.pauses = Pauses(registers.mesh.clock.now_s, registers.mesh.loop.time)
        self._tasks = tasks

    def start(self) -> None:
        self.upkeep.start()
        self._tasks.every(TICK_S, self.pauses.tick)
