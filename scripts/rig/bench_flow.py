"""Measures flow control with default settings: thin lines, stores that throttle, and memory."""

import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from . import servers
from .app import Escaped, Verification
from .bench_commands import row, table, worker_until
from .process import wait_for
from .proxy import Line
from .world import World, build

MB = 10**6
SECONDS = 40

Cells = tuple[object, ...]


def side_by_side(cases: list[Callable[[World], Cells]]) -> None:
    """These cases mostly wait, so three run at once, each on servers of its own."""

    def run(some: list[Callable[[World], Cells]]) -> list[Cells]:
        def one(case: Callable[[World], Cells]) -> Cells:
            with World(stack, build("--release")) as world:
                return case(world)

        with servers.stack(minios=0) as stack:
            return list(map(one, some))

    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(run, [cases[start::3] for start in range(3)]))
    for index in range(len(cases)):
        row(*results[index % 3][index // 3])


def backlog(total_bytes: float, smallest: int, largest: int) -> Iterator[Verification]:
    chance, number = random.Random(1), 0
    while total_bytes > 0:
        size = round(smallest * (largest / smallest) ** chance.random())
        yield Verification(f"c{(number := number + 1)}", size=size)
        total_bytes -= size


def drain(world: World, many: list[Verification]) -> tuple[float, int, int]:
    """Seconds from the worker's start until all is in every store; dead letters; outages."""
    world.declare()
    world.app.send(*many)
    began, worker = time.monotonic(), world.start(wait=False)
    wait_for("every copy", lambda: all(len(store.puts) == len(many) for store in world.stores), 900)
    return time.monotonic() - began, len(world.held("dead")), worker.log.count("outage began")


def across(world: World, what: str, mbit: float, smallest: int, largest: int) -> Cells:
    line, copies = Line(mbit), 2 if what == "both stores" else 1
    for store in world.stand_ins():
        store.delay = 0.03
    many = list(backlog(SECONDS * mbit * MB / 8 / copies, smallest, largest))
    if what == "PostgreSQL":
        # Only held messages carry material to it. These have no row, and get no retry.
        world.proxy_database(up=line)
        world.settings["retry"]["max_retries"] = 0
        world.declare()
        world.app.flood(one.body for one in many)
        world.run("migrate")
        seconds, _ = worker_until(world, f"SELECT count(*) = {len(many)} FROM identity_uploader_held")
        dead, outages = 0, world.processes[-1].log.count("outage began")
    else:
        world.proxy_broker(down=line) if what == "RabbitMQ" else world.put_behind(line, *range(copies))
        seconds, dead, outages = drain(world, many)
    share = copies * sum(one.size for one in many) * 8 / MB / mbit / seconds
    sizes = f"{smallest / 1000:,.0f} to {largest / 1000:,.0f} KB"
    return what, mbit, sizes, len(many), f"{share:.0%}", dead, outages


def thin_line(_stack: servers.Stack, _rounds: int) -> None:
    table("Across the line", "Mbit/s", "Sizes", "Messages", "Goodput", "Dead letters", "Outages")
    small, usual, mixed, largest = (15_000, 25_000), (70_000, 130_000), (20_000, 3 * MB), (15 << 20, 15 << 20)
    cases = [("both stores", 1, largest), ("RabbitMQ", 1, largest)]
    cases += [("both stores", mbit, sizes) for mbit in (1, 5, 10) for sizes in (small, mixed)]
    cases += [("one store", 5, usual)]
    cases += [(what, mbit, mixed) for what in ("RabbitMQ", "PostgreSQL") for mbit in (1, 10)]
    side_by_side([partial(across, what=what, mbit=mbit, smallest=a, largest=b) for what, mbit, (a, b) in cases])


def throttled(world: World, limit: int) -> Cells:
    delay = 0.3
    for store in world.stand_ins():
        store.delay, store.takes_at_once = delay, limit
    many = [Verification(f"c{n}", size=2000) for n in range(round(SECONDS * limit / delay))]
    seconds, dead, _ = drain(world, many)
    refused = sum(store.throttled for store in world.stores)
    return limit, f"{SECONDS / seconds:.0%}", f"{refused / (refused + 2 * len(many)):.0%}", dead


def throttling(_stack: servers.Stack, _rounds: int) -> None:
    table("Requests that each store takes at once", "Of its capacity", "Requests refused", "Dead letters")
    side_by_side([partial(throttled, limit=limit) for limit in (1, 4, 16)])


def memory(stack: servers.Stack, _rounds: int) -> None:
    def large(kind: type[Verification] = Verification, count: int = 40) -> list[Verification]:
        return [kind(f"large{n}", size=15 << 20) for n in range(count)]

    def small(size: int, count: int) -> list[Verification]:
        return [Verification(f"c{n}", size=size) for n in range(count)]

    def peak(many: list[Verification], mode: str, encrypt: bool) -> float:
        with World(stack, build("--release")) as world:
            for store in world.stand_ins():
                store.delay, store.keep_bodies, store.spare_probes = 0.3, False, True
            world.stores[1].mode = mode
            if encrypt:
                world.use_encryption()
            world.declare()
            world.app.send(*many)
            return worker_until(world, "SELECT count(material_info_url) = count(*) FROM identity_verification")[1]

    table("Backlog", "Second store", "Peak MB", "With encryption")
    for name, many, mode in (
        ("40 of 15 MiB", large, "ok"),
        ("40 of 15 MiB, with escapes", partial(large, Escaped), "hang"),
        ("500 of 2 KB, then 40 of 15 MiB", lambda: small(2000, 500) + large(), "ok"),
        ("300 of 2 MB, then 40 of 15 MiB", lambda: small(2 * MB, 300) + large(), "hang"),
        ("1 GB, in sizes from 2 KB to 15 MiB", lambda: list(backlog(1000 * MB, 2000, 15 << 20)), "hang"),
    ):
        row(name, "hangs" if mode == "hang" else "works", peak(many(), mode, False), peak(many(), mode, True))
