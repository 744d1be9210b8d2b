"""Measures the worker beside a baseline, and times the commands. Prints Markdown tables."""

import argparse
import json
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from . import servers
from .app import MAIN, Verification
from .bench_commands import commands, row, table
from .bench_flow import memory, thin_line, throttling
from .process import Process, peak_megabytes
from .world import ROOT, World, build

KB = 1024
STORE_DELAY = 0.03


@contextmanager
def arena(stack: servers.Stack, threads: int = 64, delay: float = STORE_DELAY) -> Iterator[World]:
    with World(stack, build("--release")) as world:
        for store in world.stand_ins():
            store.delay, store.keep_bodies = delay, False
        world.settings["worker"]["threads"] = threads
        world.declare()
        yield world


def ours(world: World) -> Process:
    return world.spawn("run")


def encrypting(world: World) -> Process:
    world.use_encryption()
    return ours(world)


def baseline(world: World) -> Process:
    env = {
        "SETTINGS": json.dumps(world.settings),
        "PYTHONPATH": ROOT / "scripts",
        "PYTHONDONTWRITEBYTECODE": 1,
    }
    env |= {"QUEUE": MAIN, "AWS_EC2_METADATA_DISABLED": "true"}
    process = Process([sys.executable, "-m", "rig.baseline"], world.folder / "baseline.log", env)
    world.callback(process.kill)
    return process


def cpu_seconds(process: Process) -> float:
    return float(sum(psutil.Process(process.pid).cpu_times()[:2]))


def drain(
    world: World,
    start: Callable[[World], Process],
    size: int,
    count: int,
    midway: Callable[[], None] = lambda: None,
) -> tuple[float, float, float]:
    """Rate, CPU ms a message and peak MB over a backlog, whose first fifth is not measured."""
    # Equal sizes would flatter the digests, which are computed side by side.
    chance = random.Random(1)
    world.app.send(*(Verification(f"c{n}", size=round(size * chance.uniform(0.7, 1.3))) for n in range(count)))
    os.sync()
    worker = start(world)
    first = worker.wait_until("the lead-in", lambda: (done := world.app.urls()) >= count // 5 and done, 300)
    midway()
    began, cpu = time.monotonic(), cpu_seconds(worker)
    worker.wait_until("the backlog", lambda: world.app.urls() == count, 600)
    rate = (count - first) / (time.monotonic() - began)
    return rate, 1000 * (cpu_seconds(worker) - cpu) / (count - first), peak_megabytes(worker.pid)


def medians(rounds: int, measure: Callable[[], tuple[float, ...]]) -> list[float]:
    return [statistics.median(column) for column in zip(*(measure() for _ in range(rounds)), strict=True)]


def throughput(stack: servers.Stack, rounds: int) -> None:
    table("Size", "Consumer", "Messages/s", "CPU ms a message", "Peak MB")
    for kilobytes, count in ((2, 8000), (100, 4000), (1024, 600)):
        for start, share in ((ours, 1), (encrypting, 1), (baseline, 3 if kilobytes < 1024 else 1)):

            def once(
                start: Callable[[World], Process] = start, size: int = kilobytes * KB, n: int = count // share
            ) -> tuple[float, ...]:
                with arena(stack) as world:
                    return drain(world, start, size, n)

            row(f"{kilobytes} KB", start.__name__, *medians(rounds, once))


def latency(stack: servers.Stack, _rounds: int) -> None:
    table("Consumer", "Median ms, publish to URL", "99th percentile", "Idle MB", "Idle CPU %")
    for start in (ours, baseline):
        with arena(stack, threads=32) as world:
            app, worker, samples = world.app, start(world), []
            worker.wait_until("a consumer", app.consumers)
            time.sleep(3)
            cpu = cpu_seconds(worker)
            time.sleep(10)
            idle = psutil.Process(worker.pid).memory_info().rss / 1e6, 10 * (cpu_seconds(worker) - cpu)
            app.sql("""
                CREATE FUNCTION tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NOTIFY stored; RETURN NULL; END $$;
                CREATE TRIGGER tell AFTER UPDATE ON identity_verification FOR EACH ROW EXECUTE FUNCTION tell();
                LISTEN stored""")
            app.add_rows(many := [Verification(f"c{n}", size=100 * KB) for n in range(250)])
            for body in (one.body for one in many):
                began = time.perf_counter()
                app.publish(body)
                (_,) = app.db.notifies(timeout=30, stop_after=1)
                samples.append(1000 * (time.perf_counter() - began))
            row(
                start.__name__,
                statistics.median(samples[50:]),
                statistics.quantiles(samples[50:], n=100)[-1],
                *idle,
            )


def sick_store(stack: servers.Stack, rounds: int) -> None:
    table("First store", "Messages/s at 100 KB", "CPU ms a message", "Peak MB")
    for mode in ("ok", "hang", "503", "reset"):

        def once(mode: str = mode) -> tuple[float, ...]:
            with arena(stack) as world:
                return drain(world, ours, 100 * KB, 5000, lambda: setattr(world.stores[0], "mode", mode))

        row(mode, *medians(rounds, once))


def scaling(stack: servers.Stack, _rounds: int) -> None:
    table("Threads", "Messages/s at 2 KB, stores answering after 200 ms", "CPU ms a message", "Peak MB")
    for threads in (8, 32, 128, 512):
        with arena(stack, threads, delay=0.2) as world:
            row(threads, *drain(world, ours, 2 * KB, threads * 40))


def main() -> None:
    parts = {
        part.__name__: part
        for part in (throughput, latency, sick_store, scaling, thin_line, throttling, memory, commands)
    }
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of a drain, for a median (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no part is named {unknown.pop()}")
    servers.exit_on_signals()
    os.environ["IDENTITY_UPLOADER"] = str(build("--release"))
    model = next(
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line or "CPU part" in line
    )
    print(f"{os.cpu_count()} cores,{model.split(':')[1]}")
    with servers.stack(minios=0) as stack:
        for name in arguments.parts or parts:
            parts[name](stack, arguments.rounds)


if __name__ == "__main__":
    main()
