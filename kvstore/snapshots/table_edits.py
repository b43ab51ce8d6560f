"""How a restore brings a table's definition back. No I/O."""

from random import Random
from typing import Literal

from msgspec.structs import replace

from kvstore.model.problems import TableInUse
from kvstore.tables import definitions
from kvstore.tables.data.schema import Index, Table

Fate = Literal["created", "deleted", "replaced", "altered"]


def named(table: Table, name: str, origin: bytes) -> Table:
    """A copy under a new name is not protected, so that it can be deleted once it has been looked at."""
    if origin:
        return replace(table, name=name, restored_from=origin, is_protected=False, build=None)
    return replace(table, build=None)


def has_the_keys_of(wanted: Table, held: Table) -> bool:
    """If not, it must be made anew: neither its keys nor its local indexes can be changed."""
    wanted_local, held_local = (
        {_shape(it) for it in t.layout.indexes if it.is_local} for t in (wanted, held)
    )
    return wanted.layout.keys == held.layout.keys and wanted_local == held_local


def fate_of(wanted: Table | None, held: Table | None) -> Fate | None:
    if not (wanted and held):
        return "created" if wanted else "deleted" if held else None
    if not has_the_keys_of(wanted, held):
        return "replaced"
    return "altered" if _altered(wanted, held) != held or _missing(wanted, held) else None


def check_unprotected(held: Table) -> None:
    if held.is_protected:
        raise TableInUse(
            f"the restore would delete the table {held.name}, which is protected", "lift its protection first"
        )


def restored(wanted: Table | None, rng: Random, now_ms: int, held: Table | None) -> Table | None:
    """A table that stays gets the global indexes that it lacks later, once it has its items."""
    if wanted and held and has_the_keys_of(wanted, held):
        return _altered(wanted, held)
    if held:
        check_unprotected(held)
    return wanted and definitions.created(wanted, rng, now_ms, None)


def with_the_next_index(wanted: Table, index_id: bytes, held: Table | None) -> Table | None:
    if held and not held.build and (missing := _missing(wanted, held)):
        return definitions.with_index(held, missing[0], index_id)
    return held


def _altered(wanted: Table, held: Table) -> Table:
    by_shape = {_shape(index): index for index in wanted.layout.indexes}
    for index in held.layout.indexes:
        if _shape(index) not in by_shape:
            held = definitions.without_index(held, index.name)
    indexes = tuple(replace(it, capacity=by_shape[_shape(it)].capacity) for it in held.layout.indexes)
    layout = replace(held.layout, indexes=indexes)
    is_protected = held.is_protected or wanted.is_protected
    return replace(
        wanted, layout=layout, is_protected=is_protected, created_ms=held.created_ms, build=held.build
    )


def _missing(wanted: Table, held: Table) -> list[Index]:
    shapes = set(map(_shape, held.layout.indexes))
    return [index for index in wanted.layout.indexes if _shape(index) not in shapes]


def _shape(index: Index) -> object:
    return index.name, index.keys, index.is_local, index.projection, index.included
