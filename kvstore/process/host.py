"""The members of one host: their names, ports and folders, and whether their number may change."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from cluster.placement.ring import Member, member_name
from cluster.placement.topology import Topology
from kvstore.model.settings import Settings, SettingsError
from kvstore.process.identity import check_agreement
from kvstore.process.server import ServerSettings
from kvstore.storage.directory import FORMAT_FILE, NODE_FILE, DataDirectory
from kvstore.storage.disk import STATE
from kvstore.system.addresses import split_address

log = logging.getLogger(__name__)

FOLDER_PREFIX = "member-"


class MemberSettings(NamedTuple):
    server: ServerSettings
    node: Settings


class _Folder(NamedTuple):
    """What a member's folder remembers."""

    member: Member
    topology: Topology
    listen: str


def is_a_hosts(data_dir: Path) -> bool:
    return bool(_numbers_in(data_dir))


def members_of(server: ServerSettings, settings: Settings, count: int | None) -> list[MemberSettings]:
    """What is not given is as it was last time. Raises `SettingsError`."""
    root = server.data_dir
    if (root / FORMAT_FILE).exists() or (root / NODE_FILE).exists():
        raise SettingsError(
            f"{root} is the directory of a single node; start it without --processes, or join the host with "
            "another --name and an empty directory, and then drain this node with `kvstore leave`"
        )
    folders = {number: it for number in _numbers_in(root) if (it := _read(_folder_of(root, number)))}
    if folders:
        server, settings = _as_last_time(server, settings, *min(folders.items()))
    if not (host := settings.name or settings.replace):
        raise SettingsError("a new host needs --name")
    topology = max((it.topology for it in folders.values()), key=lambda it: it.epoch, default=Topology())
    in_the_cluster = _numbers_after(f"{host}-", (member.name for member in topology.on_host(host)))
    count = count or max([*_numbers_in(root), *in_the_cluster])
    _check_none_is_dropped(host, count, in_the_cluster)
    listen = server.listen or settings.address
    addresses = tuple(_shifted(server.advertise or listen, by) for by in range(count))
    members = [
        MemberSettings(
            replace(
                server,
                data_dir=_folder_of(root, by + 1),
                listen=_shifted(listen, by),
                advertise=addresses[by],
                memcached_listen=server.memcached_listen and _shifted(server.memcached_listen, by),
            ),
            replace(
                settings,
                name=member_name(host, by + 1),
                host=host,
                host_addresses=addresses,
                join=settings.join or (addresses[:1] if by else ()),
            ),
        )
        for by in range(count)
    ]
    for number in _numbers_in(root):
        if number > count:
            _set_aside(_folder_of(root, number), topology.epoch)
    return members


def _as_last_time(
    server: ServerSettings, settings: Settings, number: int, folder: _Folder
) -> tuple[ServerSettings, Settings]:
    """A new member must not join under a mistake that the others would refuse."""
    known = folder.member
    if folder.topology.cluster_id:  # On a host, --name is the host's.
        check_agreement(settings, msgspec.structs.replace(known, name=known.host), folder.topology)
    if folder.listen and not server.listen:
        advertise = server.advertise or _shifted(known.address, 1 - number)
        server = replace(server, listen=_shifted(folder.listen, 1 - number), advertise=advertise)
    return server, replace(settings, name=settings.name or known.host, zone=settings.zone or known.zone)


def _check_none_is_dropped(host: str, count: int, in_the_cluster: list[int]) -> None:
    if dropped := [member_name(host, number) for number in in_the_cluster if number > count]:
        raise SettingsError(
            f"--processes {count} would stop {', '.join(dropped)}, which the cluster counts on; start with "
            f"--processes {max(in_the_cluster)}, drain each with `kvstore leave`, and then lower the number"
        )


def _set_aside(folder: Path, epoch: int) -> None:
    """A member that has left cannot join again, but a later one with its number can."""
    aside = folder.with_name(f"left-{folder.name}-{epoch}-{folder.stat().st_ino}")
    folder.rename(aside)
    log.info("%s is no longer in use, and you can delete it", aside)


def _numbers_in(root: Path) -> list[int]:
    return _numbers_after(FOLDER_PREFIX, (folder.name for folder in root.glob(f"{FOLDER_PREFIX}*")))


def _numbers_after(prefix: str, names: Iterable[str]) -> list[int]:
    suffixes = (name.removeprefix(prefix) for name in names if name.startswith(prefix))
    return sorted(int(suffix) for suffix in suffixes if suffix.isascii() and suffix.isdigit())


def _folder_of(root: Path, number: int) -> Path:
    return root / f"{FOLDER_PREFIX}{number}"


def _read(folder: Path) -> _Folder | None:
    node = DataDirectory(folder).read_node_file()
    state = {name.removeprefix(STATE): value for name, value in node.state.items()} if node else {}
    if b"identity" not in state:
        return None
    member = msgspec.msgpack.decode(state[b"identity"], type=Member)
    try:
        topology = Topology.decode(state[b"topology"]) if b"topology" in state else Topology()
    except ValueError as error:
        raise SettingsError(str(error)) from error
    advertised = state.get(b"advertise", b"").decode() or member.address
    return _Folder(
        msgspec.structs.replace(member, address=advertised), topology, state.get(b"listen", b"").decode()
    )


def _shifted(address: str, by: int) -> str:
    port = split_address(address)[1] + by
    if not 0 < port <= 65535:
        raise SettingsError(f"the members' ports would pass 65535; choose a lower one than in {address}")
    return f"{address.rpartition(':')[0]}:{port}"
