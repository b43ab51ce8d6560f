"""Faults planted in the product from outside, to show that the simulator and its checker catch them."""

from cluster.moves.hashtree import digest_of
from cluster.rpc.peers import Peers
from kvstore.healing.purge import Purger
from kvstore.requests.quorum import Placement
from kvstore.requests.reads import Reader
from kvstore.requests.replica import Replica
from kvstore.requests.writes import Writer


def acknowledge_before_the_sync(patch):
    patch.setattr(Peers, "_conclude", lambda self, method, result, reply: reply(None, result))


def skip_the_stamp_round(patch):
    patch.setattr(Writer, "_highest", lambda self, answers: 0)


def reuse_an_actor_id(patch):
    patch.setattr(Replica, "_own_actor", lambda self: self._membership.me.id)


def count_a_stand_ins_absent(patch):
    patch.setattr(Reader, "_stand_ins_suffice", lambda self, versions: True)


def purge_on_a_timer(patch):
    async def purge(self):
        cutoff_ms = self._now_ms() - int(self._settings.tombstone_grace_s * 1000)
        due = [position for position, since_ms in self._records.untidy(b"") if since_ms <= cutoff_ms]
        self._purge(
            [(position, digest_of(position, self._records.get(position))) for position in due], cutoff_ms
        )

    patch.setattr(Purger, "run", purge)


def serve_any_epoch(patch):
    def check_only_the_votes(self, name, epoch, args, reply, dispatch=Peers._dispatch):
        data_path = name in ("read", "stamp", "store", "mint")
        dispatch(self, name, self._membership.topology.epoch if data_path else epoch, args, reply)

    patch.setattr(Peers, "_dispatch", check_only_the_votes)


def ask_only_the_old_owners(patch):
    def leave_out_the_new(self, topology, groups, ranks, build=Placement.__init__):
        build(self, topology, (groups[0],) * len(groups), ranks)

    patch.setattr(Placement, "__init__", leave_out_the_new)
    patch.setattr(Placement, "needs", lambda self, quorum, needs=Placement.needs: needs(self, quorum)[:1])
