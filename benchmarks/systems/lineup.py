"""Starts the systems that a comparison asks for, as far as they are installed."""

import sys
from enum import StrEnum

from benchmarks.machine import BenchmarkError, describe, installed, require
from benchmarks.systems.ceiling import ceiling
from benchmarks.systems.etcd import Grpc, etcd
from benchmarks.systems.garage import garage
from benchmarks.systems.nodes import nodes


class Contender(StrEnum):
    KVSTORE = "kvstore"
    SIX = "six"
    ETCD = "etcd"
    GRPC = "grpc"
    GARAGE = "garage"
    AIOHTTP = "aiohttp"


TITLES = {
    Contender.KVSTORE: "kvstore",
    Contender.SIX: "kvstore on six nodes",
    Contender.ETCD: "etcd gateway",
    Contender.GRPC: "etcd gRPC",
    Contender.GARAGE: "Garage K2V",
    Contender.AIOHTTP: "Bare aiohttp",
}
PROGRAMS = {Contender.ETCD: ["etcd"], Contender.GRPC: ["etcd", "h2load"], Contender.GARAGE: ["garage"]}


def available(wanted):
    """Also prints the versions of their programs."""
    require("wrk")
    found = [
        contender
        for contender in Contender
        if contender in wanted
        and all(installed(program, TITLES[contender]) for program in PROGRAMS.get(contender, ()))
    ]
    if not found:
        raise BenchmarkError("none of the chosen systems is installed")
    describe(["wrk", *sorted({program for contender in found for program in PROGRAMS.get(contender, ())})])
    return found


def start(stack, contenders, size=3):
    """The running systems by title. `size` applies to kvstore and etcd; the others have three nodes."""
    systems = {}
    for contender in contenders:
        match contender:
            case Contender.KVSTORE:
                system = stack.enter_context(nodes(size))
                print("kvstore runs as processes", *system.pids, file=sys.stderr)  # For a profiler.
            case Contender.SIX:
                system = stack.enter_context(nodes(6))
            case Contender.ETCD:
                system = stack.enter_context(etcd(size))
            case Contender.GRPC:
                system = Grpc(systems.get(TITLES[Contender.ETCD]) or stack.enter_context(etcd(size)))
            case Contender.GARAGE:
                system = stack.enter_context(garage())
            case Contender.AIOHTTP:
                system = stack.enter_context(ceiling())
        systems[TITLES[contender]] = system
    return systems
