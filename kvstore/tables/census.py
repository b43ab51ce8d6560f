"""Adds up what the members hold of tables. It is exact while all copies agree and no ring change runs."""

from cluster.errors import ClusterError
from cluster.membership.mesh import Mesh
from cluster.rpc.methods import Message, Method
from cluster.tasks import outcomes
from kvstore.tables.data.schema import Table
from kvstore.tables.holdings import Holdings
from kvstore.tables.requests import Described, Totals


class TotalsWanted(Message):
    ids: list[bytes]


TABLE_TOTALS = Method("table_totals", TotalsWanted, list[Totals], timeout_s=0.5)


class Census:
    def __init__(self, mesh: Mesh, holdings: Holdings) -> None:
        self._mesh = mesh
        mesh.peers.serve(TABLE_TOTALS, lambda wanted: list(map(holdings.totals, wanted.ids)))

    async def describe(self, tables: list[Table]) -> list[Described]:
        """Members that do not answer are made up for by the shares of those that do."""
        ring, ids = self._mesh.membership.topology.ring, [it for table in tables for it in table.layout.ids]
        nodes = [member.id for member in ring.members if self._mesh.is_responsive(member.id)]
        replies = await outcomes(
            *(self._mesh.peers.ask(node, TABLE_TOTALS, TotalsWanted(ids)) for node in nodes)
        )
        held = {
            node: its for node, its in zip(nodes, replies, strict=True) if not isinstance(its, ClusterError)
        }
        is_whole = len(held) == len(ring.members)
        copies = (
            ring.copies if is_whole else sum(share for node, share in ring.shares().items() if node in held)
        )
        totals = {
            owner_id: Totals(
                round(sum(its[at].items for its in held.values()) / (copies or 1)),
                round(sum(its[at].size_bytes for its in held.values()) / (copies or 1)),
            )
            for at, owner_id in enumerate(ids)
        }
        return [Described(table, {it: totals[it] for it in table.layout.ids}) for table in tables]
