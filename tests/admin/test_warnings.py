"""Each warning is raised, names its member and a remedy, and clears."""

import asyncio
import re
import time
from pathlib import Path

import pytest

from kvstore.storage.disk import Room
from tests.simulation.disk import SYNC_S
from tests.simulation.world import scenario
from tests.support.processes import Cluster, kvstore, repeating, wait_until

ROOT = Path(__file__).parents[2]


async def codes(machine):
    status = await machine.status()
    assert status["warnings"] == [warning["detail"] for warning in status["warning_details"]]
    assert all(
        it["detail"].startswith(it["member"]) and "; " in it["detail"] for it in status["warning_details"]
    )
    return {(warning["code"], warning["member"]) for warning in status["warning_details"]}


async def until(world, via, condition):
    started = world.now
    while not condition(found := await codes(via)):
        assert world.now < started + 60, found
        await asyncio.sleep(0.5)


def known_to_the_process(**facts):
    """What a node learns from its files and its machine. The tests on real nodes cover that step."""

    def examine(_, vitals):
        vars(vitals).update(facts)

    return lambda world, machine: setattr(machine.node, "examine", examine)


def forgotten(world, machine):
    machine.node.examine = lambda *_: None


def setting(part, name, value):
    return lambda world, machine: setattr(getattr(machine, part) if part else machine, name, value)


def restarted(**settings):
    return lambda world, machine: machine.restart(**settings)


def another_version(world, machine):
    machine.node.examine = lambda report, _: setattr(report, "version", "0.1.0")


def slow_link(world, machine):
    world.network.intercept = lambda source, *_: 0.2 * (source == machine.address)


CASES = {
    "member_down": (lambda world, machine: machine.lose_power(), restarted()),
    "slow_member": (slow_link, lambda world, _: setattr(world.network, "intercept", None)),
    "slow_disk": (setting("disk", "sync_s", 0.7), setting("disk", "sync_s", SYNC_S)),
    "disk_failing": (setting("disk", "full", True), setting("disk", "full", False)),
    "disk_full": (setting("disk", "room_left", Room.IN_RESERVE), setting("disk", "room_left", Room.ENOUGH)),
    "damage": (lambda world, machine: machine.disk.spoil(b"r", b"s"), lambda *_: None),
    "clock_apart": (setting(None, "clock_offset_s", 90), setting(None, "clock_offset_s", 0)),
    "settings_differ": (restarted(request_timeout_s=3), restarted(request_timeout_s=2)),
    "versions_differ": (another_version, forgotten),
    "time_unknown": (known_to_the_process(clock_known=False, uptime_s=20), forgotten),
    "disk_low": (known_to_the_process(disk_free_bytes=1 << 30, disk_used_bytes=2 << 30), forgotten),
    "connections_high": (known_to_the_process(connections_share=0.9), forgotten),
    "watchers_high": (known_to_the_process(watchers_share=0.9), forgotten),
    "change_log_full": (known_to_the_process(change_log_share=0.9), forgotten),
}


@pytest.mark.parametrize("code", CASES)
@scenario(scrub_interval_s=2)
async def test_a_warning_about_a_member(world, code):
    via, _, victim = await world.found(3)

    async def write():
        while True:
            await via.put("key", b"value")
            await asyncio.sleep(0.3)

    world.loop.create_task(write())
    await asyncio.sleep(5)
    assert not await codes(via)
    CASES[code][0](world, victim)
    await until(world, via, lambda found: (code, "n3") in found)
    assert {member for _, member in await codes(via)} == {"n3"}
    CASES[code][1](world, victim)
    await until(world, via, lambda found: not found)


@scenario(hint_bytes_max=1000)
async def test_hints_that_fill_their_space(world):
    via, _, absent = await world.found(3)
    absent.lose_power()
    await via.put("key", bytes(800))
    await until(world, via, lambda found: ("hints_filling", "n1") in found)
    absent.start()
    await until(world, via, lambda found: not found)


@scenario()
async def test_a_held_level(world):
    machines = await world.found(3, hold_level=True)
    assert ("level_held", "n2") in await codes(machines[0])
    for machine in machines:
        machine.restart(hold_level=False)
    await until(world, machines[0], lambda found: not found)


@scenario()
async def test_zones_that_are_too_few_or_stray(world):
    via, *_ = await world.found(3, "ab")
    assert await codes(via) == {("zone_layout", "n1")}
    world.machine("c").start()
    world.machine(None).start()
    await until(world, via, lambda found: found == {("stray_zone", "n5")})
    assert "a, b, c" in (await via.status())["warnings"][0]
    await via.admin("leave", "n5")
    await until(world, via, lambda found: not found)


@scenario()
async def test_a_move_that_cannot_fetch(world):
    via, *_ = await world.found(3)
    await asyncio.gather(*(via.put(f"k{index}", b"v") for index in range(50)))
    joiner = world.machine("a")
    world.network.mute(joiner, b"fetch")
    joiner.start()
    await until(world, via, lambda found: ("move_failing", "n4") in found)
    world.network.heal()
    await until(world, via, lambda found: not found)


def test_every_warning_is_documented_and_tested():
    source = "".join((ROOT / "kvstore/admin" / name).read_text() for name in ("warnings.py", "vitals.py"))
    found = set(re.findall(r'(?:yield \(?|\n +\(?)\s*(?:[\w.]+,\s+)?"([a-z_]+)",\s', source)) - {
        "connections"
    }
    page = (ROOT / "docs/reference/metrics-and-warnings.md").read_text()
    table = page.partition("## Warnings")[2].partition("\n## ")[0]
    assert found == set(re.findall(r"`([a-z_]+)`", "".join(re.findall(r"(?m)^\|[^|]+", table))))
    tests = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert not [code for code in found if f'"{code}"' not in tests]


@pytest.mark.slow
def test_a_member_that_is_mostly_frozen_is_named_everywhere(tmp_path):
    with Cluster(tmp_path) as nodes:
        via, _, victim = nodes

        def stutter(_):
            victim.freeze()
            time.sleep(0.8)
            victim.thaw()
            time.sleep(0.2)

        def write(turn):
            via.http.put(f"/v1/kv/{turn}?w=all")

        with repeating(write):
            wait_until(lambda: not via.warnings())
            started = time.monotonic()
            with repeating(stutter):
                wait_until(lambda: via.metric('kvstore_warning{code="slow_member",member="n3"}'), 30)
                print(f"named after {time.monotonic() - started:.0f} s")
                wait_until(lambda: b"warning: n3 is slow" in kvstore("status", "--url", via.url).stdout)
                wait_until(lambda: via.warnings() == {("slow_member", "n3")})
        assert re.search(r"slow request: PUT /v1/kv/ \(204\) took \d+ ms; n3 kept the call", via.log())
        assert "n3 is slow" in via.log() and via.metric('kvstore_peer_call_seconds_sum{peer="n3"}') > 1
        wait_until(lambda: not via.warnings())

        victim.kill()
        nodes[1].kill()
        wait_until(lambda: via.http.get("/readyz").status_code == 503)
        status = via.status()
        assert not status["settled"] and "n2, n3" in status["problem"]
        assert [member["current"] for member in status["members"]] == [True, False, False]
