"""Looks at the cluster's warnings now and then, for the log and the metrics, so that nobody has to ask."""

import asyncio
import logging
import re

from kvstore.admin.status import Observer
from kvstore.model.status import MemberWarning

log = logging.getLogger(__name__)

_FIGURES = re.compile(r"[0-9.]+ ?\w*")  # A warning is not logged again just because these change.
INTERVAL_S = 2.0
INTERVAL_S_EACH = 0.2  # For each member, since every node asks all of them.


class WarningMonitor:
    """Keeps the cluster's current warnings for the metrics, and logs each when it appears or clears."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._logged: set[str] = set()
        self.warnings: dict[tuple[str, str], MemberWarning] = {}  # By code and member.

    async def run(self) -> None:
        status = await self._observer.status()
        found = {(warning.code, warning.member): warning for warning in status.warning_details}
        gists = {_FIGURES.sub("", warning.detail): warning for warning in status.warning_details}
        for warning in (warning for gist, warning in gists.items() if gist not in self._logged):
            log.warning("%s", warning.detail, extra={"code": warning.code, "member": warning.member})
        self._logged = set(gists)
        for code, member in self.warnings.keys() - found.keys():
            log.info("the warning %s about %s has cleared", code, member)
        self.warnings = found
        await asyncio.sleep(INTERVAL_S_EACH * len(status.members))
