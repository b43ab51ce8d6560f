"""Puts a node's credentials into force, at its start and on SIGHUP."""

import logging
import time

from cluster.rpc.links import WebSocketNetwork
from kvstore.admin.report import Report
from kvstore.admin.vitals import Vitals
from kvstore.fronts.access import Access
from kvstore.fronts.listener import Listener
from kvstore.process import credentials
from kvstore.process.credentials import Credentials, Sources
from kvstore.process.node import Node
from kvstore.system.files import FileError

log = logging.getLogger(__name__)


class Reloader:
    """Gives the secrets, tokens and certificates to the parts that use them."""

    def __init__(
        self,
        sources: Sources,
        first: Credentials,
        node: Node,
        access: Access,
        network: WebSocketNetwork,
        listener: Listener,
    ) -> None:
        self._sources, self._node = sources, node
        self._access, self._network, self._listener = access, network, listener
        self._reload_error: str | None = None
        self._use(first)

    def reload(self) -> None:
        try:
            self._use(credentials.load(self._sources))
        except FileError as error:
            self._reload_error = str(error)
            log.error("the reload changed nothing: %s", error)
        else:
            self._reload_error = None
            # Each watcher resumes with its token, if that still holds.
            self._node.watches.feed.channels.cut_all()
            self._node.tasks.spawn(self._report_reload(self._now))

    async def _report_reload(self, loaded: Credentials) -> None:
        """The line tells the operator that the next round of a rotation may begin."""
        await self._network.wait_replaced()
        log.info(
            "reloaded %d secret(s), %d token(s) and any certificates", len(loaded.secrets), len(loaded.tokens)
        )

    def examine(self, report: Report, vitals: Vitals) -> None:
        report.settings |= self._now.digests
        report.refusals = self._network.refusals
        vitals.certificates_left_s = {flag: at - time.time() for flag, at in self._now.expiries_s.items()}
        vitals.shortest_secret = min(map(len, self._now.secrets), default=vitals.shortest_secret)
        vitals.allows_open_peers = self._network.allows_open_peers
        vitals.reload_error = self._reload_error

    def _use(self, new: Credentials) -> None:
        self._now = new
        self._access.set(new.secrets, new.tokens)
        self._network.use(new.link_secrets, new.peer_tls)
        self._listener.tls = new.server_tls
