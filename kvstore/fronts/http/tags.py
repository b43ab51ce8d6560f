"""ETags as text."""

import re
from collections.abc import Sequence

from kvstore.model.changes import Condition, Tags
from kvstore.model.problems import BadRequest
from kvstore.model.versions import Version

_OURS = re.compile(r'"([0-9a-f]{16})"|([0-9a-f]{16})')  # A shell may have eaten the quotes.
_ITEM = r'(?:W/)?"[!#-~]*"|[0-9a-f]{16}'
_LIST = re.compile(rf"(?:{_ITEM})(?:[ ,]+(?:{_ITEM}))*")
LIST_LENGTH_MAX = 4096


def etag(tag: int) -> str:
    return f'"{tag.to_bytes(8).hex()}"'


def is_current(if_none_match: str, live: Sequence[Version]) -> bool:
    """Whether a read can answer 304. Text that is no ETag matches nothing, and so is not refused."""
    return bool(live) if if_none_match == "*" else len(live) == 1 and f"{live[0].tag:016x}" in if_none_match


def condition_of(if_match: Tags | None, if_none_match: str | None) -> Condition | None:
    """The condition of a write. If-None-Match also compares weak tags."""
    if if_match is None and if_none_match is None:
        return None
    return Condition(if_match, tags_of("If-None-Match", if_none_match and if_none_match.replace('W/"', '"')))


def tags_of(name: str, text: str | None) -> Tags | None:
    """A tag that this store cannot have made matches nothing."""
    if text is None:
        return None
    if text == "*":
        return "*"
    if len(text) > LIST_LENGTH_MAX or not _LIST.fullmatch(text):
        raise BadRequest(f"{name} must be * or ETags, each in the double quotes that it came in")
    ours = filter(None, map(_OURS.fullmatch, re.findall(_ITEM, text)))
    return [int(found[1] or found[2], 16) for found in ours]
