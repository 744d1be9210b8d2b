"""Times every command and background job, at a usual size and at ten times that."""

import hashlib
import json
import random
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from . import servers
from .app import MAIN, Verification
from .process import Process, peak_megabytes, wait_for
from .world import World, build

# Seconds, and the process's peak MB.
Timing = tuple[float, float]


def table(*heads: str) -> None:
    print(f"\n| {' | '.join(heads)} |\n|{' --- |' * len(heads)}", flush=True)


def row(*cells: object) -> None:
    def show(cell: object) -> str:
        return (f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}") if isinstance(cell, float) else str(cell)

    print(f"| {' | '.join(map(show, cells))} |", flush=True)


@dataclass(frozen=True)
class Awkward(Verification):
    """Material that is full of escapes and Chinese text."""

    @property
    def material(self) -> bytes:
        words = random.Random(self.certify_id).choices(["张三", '"', "\\", "\n", "a/b", "身份证"], k=self.size // 4)
        return json.dumps({"text": "".join(words)}, ensure_ascii=False).encode()


def watch(process: Process, done: Callable[[], object], every: float) -> Timing:
    began, peaks = time.monotonic(), [0.0]

    def check() -> object:
        peaks.append(peak_megabytes(process.pid))
        return done()

    wait_for(process.log_file.stem, check, 1800, every)
    return time.monotonic() - began, max(peaks)


def timed(world: World, *arguments: object, status: int = 0) -> Timing:
    command = world.spawn(*arguments)
    timing = watch(command, lambda: not command.running, 0.005)
    if command.child.returncode != status:
        raise RuntimeError(command.log[-2000:])
    return timing


def worker_until(world: World, query: str) -> Timing:
    worker = world.spawn("run")
    timing = watch(worker, lambda: world.app.value(query), 0.1)
    worker.stop()
    return timing


def steps(world: World, many: list[Verification]) -> Iterator[tuple[str, Timing]]:
    """Each step leaves the messages where the next one finds them."""
    app, (first, second) = world.app, world.stand_ins()
    file = world.folder / "messages.jsonl"
    with file.open("wb") as lines:
        lines.writelines(one.body + b"\n" for one in many)
    world.settings["outbox"]["max_queue_depth"] = 10**9
    world.settings["retry"] = {"max_retries": 1, "delay_ms": 100}
    world.settings["log"]["level"] = "warn"

    array = world.folder / "messages.json"
    array.write_bytes(b"[%b]" % b",".join(one.body for one in many))
    yield "`publish`, a JSON array", timed(world, "publish", array)
    app.channel.queue_purge(MAIN)
    yield "`publish`", timed(world, "publish", file)
    yield "`backlog park`", timed(world, "backlog", "park")
    yield "`backlog release`", timed(world, "backlog", "release")
    all_dead = f"SELECT count(*) = {len(many)} FROM identity_uploader_held WHERE state = 'dead'"
    yield "failure path: a retry, then a dead letter", worker_until(world, all_dead)
    yield "`dlq list`", timed(world, "dlq", "list")
    yield "`dlq replay --all`", timed(world, "dlq", "replay", "--all")
    app.channel.queue_purge(MAIN)

    with app.db.cursor().copy("COPY mq_message (content) FROM STDIN") as copy:
        for one in many:
            copy.write_row([one.body.decode()])
    first.mode = second.mode = "503"
    yield (
        "the relay",
        worker_until(world, "SELECT NOT EXISTS (SELECT FROM mq_message WHERE message_status IS DISTINCT FROM 3)"),
    )
    world.run("backlog", "park")
    app.add_rows(many)
    first.mode = "ok"
    yield "`backlog process`, one store", timed(world, "backlog", "process")
    second.mode = "ok"
    yield "owed copies", worker_until(world, "SELECT NOT EXISTS (SELECT FROM identity_uploader_owed)")
    yield "`verify`", timed(world, "verify")
    yield "`verify --quick`", timed(world, "verify", "--quick")
    world.use_encryption()
    first.sorted_keys, second.sorted_keys = sorted(first.objects), sorted(second.objects)
    yield "`reencrypt`", timed(world, "reencrypt", "--yes")
    app.sql("UPDATE identity_uploader_ledger SET claimed_at = now() - interval '2 d'")
    world.settings["retention"] = {"material_days": 1}
    yield "`expire`", timed(world, "expire", "--yes")


def large_tables(world: World, rows: int) -> Iterator[tuple[str, Timing]]:
    """With that many rows in the application's table, the ledger, the outbox and the dead letters, and objects too."""
    keys = (f"identity-material/用户{n}/{hashlib.md5(b'%d' % n).hexdigest()}.json" for n in range(1, rows + 1))
    objects = dict.fromkeys(keys, b"x")
    for store in (stores := world.stand_ins()):
        store.objects, store.sorted_keys = dict(objects), sorted(objects)
    world.run("migrate")
    world.declare()
    numbers, key = (
        f"FROM generate_series(1, {rows}) n",
        "'identity-material/用户' || n || '/' || md5(n::text) || '.json'",
    )
    world.app.sql(f"""
        INSERT INTO identity_verification (username, certify_id, updated_at, material_info_url)
            SELECT '用户' || n, md5(n::text), now() - interval '1 day', '{stores[0].url_of("")}' || {key} {numbers};
        INSERT INTO identity_uploader_ledger (certify_id, state, username, object_key, md5, size, stores, claimed_at)
            SELECT md5(n::text), 'stored', '用户' || n, {key}, decode(md5('x'), 'hex'), 1, '{{cos,oss}}',
                   now() - interval '1 day' {numbers};
        INSERT INTO identity_uploader_held
            (state, fingerprint, certify_id, username, reason, retry_count, held_at, envelope, body)
            SELECT 'dead', int4send(n), md5(n::text), '用户' || n, 'row_missing', 4,
                   now() - interval '1 day', '{{}}', '' {numbers};
        INSERT INTO mq_message (message_status) SELECT 3 {numbers}""")
    world.app.sql("VACUUM ANALYZE")
    yield "`status`", timed(world, "status")
    yield "`list`", timed(world, "list")
    states = (f"--state {state}" for state in ("missing", "owed", "erased", "expired"))
    for option in ("--username 用户7", "--since 1h", "--until 2d", *states):
        yield f"`list {option.removesuffix(' 用户7')}`", timed(world, "list", *option.split())
    yield "`export`", timed(world, "export", "--username", "用户7", "--out", world.folder / "export", status=1)
    yield "`dlq list`", timed(world, "dlq", "list")
    yield "`dlq list --username`", timed(world, "dlq", "list", "--username", "用户7")
    yield "`verify --quick`", timed(world, "verify", "--quick")
    yield "`erase --username`", timed(world, "erase", "--username", "用户7", "--yes")
    world.app.send(*(Verification(f"c{n}", size=2048) for n in range(5000)))
    recent = "SELECT count(stored_at) = 5000 FROM identity_uploader_ledger WHERE claimed_at > now() - interval '1 h'"
    yield "`run`, 5,000 messages", worker_until(world, recent)
    world.app.sql("""
        UPDATE identity_verification SET material_info_url = NULL WHERE certify_id < '8';
        UPDATE identity_uploader_ledger SET state = 'erased', expired = true, username = NULL, object_key = NULL
            WHERE certify_id < '8';
        DELETE FROM identity_uploader_held""")
    world.app.sql("VACUUM ANALYZE")
    yield "`list --state missing`, half of them expired", timed(world, "list", "--state", "missing")
    for statement in re.findall("CREATE INDEX [^;]+", world.run("check").stdout.decode()):
        world.app.sql(statement)
    yield "The same, with any indexes that `check` names", timed(world, "list", "--state", "missing")
    yield "`list --username`, with those indexes", timed(world, "list", "--username", "用户8")


def compare(stack: servers.Stack, columns: dict[str, Callable[[World], Iterator[tuple[str, Timing]]]]) -> None:
    cells: dict[str, list[str]] = {}
    for scenario in columns.values():
        with World(stack, build("--release")) as world:
            for name, (seconds, megabytes) in scenario(world):
                cells.setdefault(name, []).append(f"{seconds:.3g} s, {megabytes:.0f} MB")
    table("", *columns)
    for name, timings in cells.items():
        row(name, *timings)


def commands(stack: servers.Stack, _rounds: int) -> None:
    def plain(count: int, size: int) -> Callable[[World], Iterator[tuple[str, Timing]]]:
        return lambda world: steps(world, [Verification(f"c{n}", size=size) for n in range(count)])

    mixed: list[Verification] = [
        Awkward(f"c{n}", f"用户{n}", 200_000 if n % 100 == 0 else 200 * (1 + n % 20)) for n in range(10_000)
    ]
    compare(
        stack,
        {
            "10,000 of 2 KB": plain(10_000, 2048),
            "100,000 of 2 KB": plain(100_000, 2048),
            "10,000 mixed": lambda world: steps(world, mixed),
            "1,000 of 1 MB": plain(1000, 1 << 20),
            "40 of 15 MiB": plain(40, 15 << 20),
        },
    )
    compare(stack, {f"{rows:,} rows": partial(large_tables, rows=rows) for rows in (10**5, 10**6)})
