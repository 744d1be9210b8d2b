"""The seeded fault test: numbered messages flow while everything around the worker fails."""

import contextlib
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import pika
import psycopg
import pyrage

from .app import DEAD, EXCHANGE, MAIN, MAIN_KEY, RETRY, Verification, spring_properties
from .process import peak_megabytes, succeeds, wait_for
from .proxy import Line
from .world import World

OUTAGES = (pika.exceptions.AMQPError, psycopg.OperationalError, OSError)


@dataclass
class Figures:
    stored: int
    dead: int
    erased: int
    replaced: int
    duplicates: int
    faults: Counter[str]
    lost: list[int]
    leaked: list[int]
    peak_megabytes: float
    findings: list[object]

    def are_clean(self) -> bool:
        return not (self.lost or self.leaked or self.findings)


class FaultTest:
    """The seed fixes the messages and the faults. How they interleave is left to chance."""

    def __init__(self, world: World, seed: int, messages: int, large_size: int = 50_000, encrypt: bool = False) -> None:
        self.world, self.seed, self.count = world, seed, messages
        self.random, self.large_size, self.peak = random.Random(seed), large_size, 0.0
        self.stores = world.stand_ins()
        self.lines = [Line(), Line(), Line()]
        world.put_behind(self.lines[0])
        self.proxies = [
            world.proxy_broker(line := self.lines[1], line),
            world.proxy_database(line := self.lines[2], line),
        ]
        world.settings["retry"]["delay_ms"] = 300
        world.settings["upload"]["timeout_ms"] = world.settings["postgres"]["timeout_ms"] = 3000
        world.declare()
        # The producer keeps pace with the faults, so that each one meets traffic.
        self.allowed = self.sent = self.duplicates = 0
        self.abandoned = False
        self.erased: set[str] = set()
        self.rivals: set[int] = set()  # Those for which other bytes were sent, to replace the first.
        self.damaged: set[str] = set()  # People who are left to `verify --repair`.
        self.kinds: dict[str, Callable[[], None]] = {
            "kill the worker": self.kill_worker,
            "kill the broker": lambda: self.restart(world.stack.broker.kill, world.stack.broker.start),
            "kill PostgreSQL": lambda: self.restart(world.stack.postgres.kill, world.stack.postgres.start),
            "cut connections": self.cut_connections,
            "freeze a connection": self.freeze,
            "a store hangs": lambda: self.sicken(1, mode="hang"),
            "a store fails": lambda: self.sicken(1, mode=self.random.choice(["503", "403", "reset"])),
            "a store answers late": lambda: self.sicken(1, delay=self.random.uniform(0.3, 4)),
            "both stores fail": lambda: self.sicken(2, mode=self.random.choice(["503", "hang"])),
            "stores throttle": lambda: self.sicken(2, delay=0.05, takes_at_once=self.random.choice([1, 4, 16])),
            "a line gets thin": self.thin_a_line,
            "purge the retry queue": self.purge_retries,
            "kill backlog commands": self.kill_backlog_commands,
            "kill an erase": self.kill_erase,
            "kill a replace": self.kill_replace,
            "kill a repair": self.kill_repair,
        }
        self.identity = None
        if encrypt:
            self.identity = pyrage.x25519.Identity.from_str(world.use_encryption().read_text().split()[-1])
            self.kinds["kill a reencrypt"] = self.kill_reencrypt

    def opened(self, stored: bytes | None) -> bytes:
        """With encryption on, what is not encrypted counts as lost."""
        with contextlib.suppress(pyrage.DecryptError):
            return pyrage.decrypt(stored or b"", [self.identity]) if self.identity else stored or b""
        return b""

    def in_every_store(self, one: Verification) -> bool:
        return all(self.opened(store.get(one.key)) == one.material for store in self.stores)

    def verification(self, number: int, variant: int = 0) -> Verification:
        username = "rowless" if number % 200 == 2 else f"user{number // 10}"
        return Verification(f"c{number}", username, self.large_size if number % 101 == 0 else 1000, variant)

    def body(self, number: int) -> bytes:
        """One in 200 is cut off. Another one in 200 will find no row."""
        body = self.verification(number).body
        return body[:-20] if number % 200 == 1 else body

    def run(self, faults: int, patience: float = 180) -> Figures:
        self.world.app.add_rows(self.verification(n) for n in range(self.count) if n % 200 != 2)
        self.worker = self.world.start()
        schedule: list[str] = []
        while len(schedule) < faults:
            schedule += self.random.sample(sorted(self.kinds), len(self.kinds))
        with ThreadPoolExecutor(1) as pool:
            producer = pool.submit(self.produce)
            try:
                for done, name in enumerate(schedule[:faults], 1):
                    self.let_flow(self.count * done // faults, producer)
                    self.kinds[name]()
                producer.result(600)
            finally:
                self.abandoned = True
        wait_for("the release", lambda: self.world.run("backlog", "release", status=None).returncode == 0)
        with contextlib.suppress(TimeoutError):
            wait_for("the end", self.is_quiet_and_whole, patience, every=1)
        figures = self.audit(Counter(schedule[:faults]))
        # The short timeouts were for the faults. A busy machine must not make a good copy look unreadable.
        del self.world.settings["upload"]["timeout_ms"], self.world.settings["postgres"]["timeout_ms"]
        figures.findings = self.world.json("verify", status=None)[:-1]
        return figures

    def let_flow(self, allowed: int, producer: Future[None]) -> None:
        """Returns in the midst of a burst, with the worker consuming."""
        self.worker.wait_until_ready()
        self.allowed, midway = allowed, (self.allowed + allowed) // 2
        wait_for("traffic", lambda: self.sent >= midway or (producer.done() and producer.result()), 300, 0.005)

    def produce(self) -> None:
        """Sends each message until it is confirmed: one in five through the outbox, one in twenty twice."""
        app, chance = self.world.app, random.Random(self.seed)
        for number in range(self.count):
            wait_for("its turn", lambda: self.sent < self.allowed or self.abandoned, 600)
            if self.abandoned:
                return
            repeats = [chance.randint(max(0, number - 50), number)] if chance.random() < 0.05 else []
            for body in map(self.body, [number, *repeats]):
                self.confirm(body, through_outbox=chance.random() < 0.2)
            self.duplicates += len(repeats)
            self.sent += 1
        app.disconnect()

    def confirm(self, body: bytes, through_outbox: bool) -> None:
        app, insert = self.world.app, "INSERT INTO mq_message (content) VALUES (%s)"
        send = (lambda: app.sql(insert, body.decode())) if through_outbox else (lambda: app.publish(body))
        wait_for("a confirm", lambda: succeeds(send, *OUTAGES), 300, 0.2)

    def last_a_while(self) -> None:
        time.sleep(self.random.uniform(0.2, 2))

    def kill_worker(self) -> None:
        self.stop_worker()
        self.worker = self.world.start(wait=False)

    def stop_worker(self) -> None:
        self.worker.wait_until("a living worker", lambda: self.worker.running)
        self.peak = max(self.peak, peak_megabytes(self.worker.pid))
        self.worker.kill()

    def restart(self, kill: Callable[[], None], start: Callable[[], None]) -> None:
        kill()
        self.last_a_while()
        start()

    def cut_connections(self) -> None:
        for listener in self.random.sample([*self.proxies, *self.stores], 3):
            listener.cut()

    def freeze(self) -> None:
        proxy = self.random.choice(self.proxies)
        proxy.freeze()
        time.sleep(self.random.uniform(1, 5))
        proxy.thaw()

    def sicken(self, count: int, mode: str = "ok", delay: float = 0, takes_at_once: int | None = None) -> None:
        for store in self.random.sample(self.stores, count):
            store.mode, store.delay, store.takes_at_once = mode, delay, takes_at_once
        self.last_a_while()
        for store in self.stores:
            store.mode, store.delay, store.takes_at_once = "ok", 0, None

    def thin_a_line(self) -> None:
        line = self.random.choice(self.lines)
        line.mbit = self.random.choice([1, 5, 10])
        time.sleep(self.random.uniform(2, 6))
        line.mbit = None

    def purge_retries(self) -> None:
        with self.world.stack.broker.connect() as connection:
            for _ in range(5):
                connection.channel().queue_purge(RETRY)
                time.sleep(0.1)

    def kill_backlog_commands(self) -> None:
        self.stop_worker()
        self.last_a_while()
        for name in ("park", "process", "release"):
            self.start_and_kill("backlog", name, *([] if name == "park" else ["--rate", 200]))
        self.worker = self.world.start(wait=False)

    def start_and_kill(self, *arguments: object, within: float = 0.4) -> None:
        command = self.world.spawn(*arguments)
        time.sleep(self.random.uniform(0.02, within))
        command.kill()

    def kill_erase(self) -> None:
        """Of a person whose messages are on their way. It is run again until it says that it is done."""
        username = f"user{min(self.sent, self.count - 1) // 10}"
        self.erased.add(username)
        self.start_and_kill(*(erase := ("erase", "--username", username, "--yes")))
        wait_for("the erase", lambda: self.world.run(*erase, status=None).returncode == 0, 300, 0.5)

    def kill_replace(self) -> None:
        self.rivals.add(number := self.stored_number())
        self.damaged.add((rival := self.verification(number, variant=1)).username)
        with self.world.stack.broker.connect() as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish(EXCHANGE, MAIN_KEY, rival.body, spring_properties())
        is_dead = "SELECT id FROM identity_uploader_held WHERE state = 'dead' AND certify_id = %s"
        ((letter,),) = wait_for("the conflict", lambda: self.query(is_dead, rival.certify_id), 300, 0.1)
        self.start_and_kill("dlq", "replay", letter, "--replace", "--yes")

    def kill_repair(self) -> None:
        one = self.verification(self.stored_number())
        self.damaged.add(one.username)
        del self.random.choice(self.stores).objects[one.key]
        self.start_and_kill("verify", "--repair", *self.random.choice([["--quick"], ["--username", one.username]]))

    def kill_reencrypt(self) -> None:
        """With one more recipient, so that it rewrites all that it meets."""
        self.world.settings["encryption"]["recipients"] = [str(pyrage.x25519.Identity.generate().to_public())]
        self.start_and_kill("reencrypt", "--yes", within=2)

    def stored_number(self) -> int:
        """One that is in both stores, and whose person no command has touched."""

        def is_fit(one: Verification) -> bool:
            return one.username not in self.erased | self.damaged and self.in_every_store(one)

        return wait_for("a stored one", lambda: (n := self.random.randrange(self.count)) * is_fit(self.verification(n)))

    def query(self, statement: str, *parameters: object) -> list[Any]:
        """On a connection of its own, since the producer is using the application's."""
        with self.world.stack.postgres.connect(self.world.name) as connection:
            return connection.execute(statement, parameters).fetchall()

    def is_quiet_and_whole(self) -> bool:
        world, app = self.world, self.world.app
        self.worker.wait_until_ready()
        unsent = "SELECT count(*) FROM mq_message WHERE message_status <> 3"
        with contextlib.suppress(*OUTAGES):
            if any(map(app.depth, (MAIN, RETRY, DEAD))) or app.value(unsent) or world.owed() or world.held("retrying"):
                return False
            for username in sorted(self.damaged):
                if world.run("verify", "--repair", "--username", username, status=None).returncode == 0:
                    self.damaged.remove(username)
            return self.audit(Counter()).are_clean()
        return False

    def audit(self, faults: Counter[str]) -> Figures:
        urls = dict(self.world.app.sql("SELECT certify_id, material_info_url FROM identity_verification"))
        dead = {_without_error(self.opened(letter.body)) for letter in self.world.held("dead")}
        peak = max(self.peak, peak_megabytes(self.worker.pid))
        figures = Figures(0, 0, 0, 0, self.duplicates, faults, lost=[], leaked=[], peak_megabytes=peak, findings=[])
        held = [self.opened(body) for (body,) in self.world.app.sql("SELECT body FROM identity_uploader_held")]
        unsent = self.world.app.sql("SELECT convert_to(content, 'UTF8') FROM mq_message WHERE content IS NOT NULL")
        messages = b"".join([*held, *(body for (body,) in unsent)])
        for number in range(self.count):
            one, rival = self.verification(number), self.verification(number, variant=1)
            has_url = urls.get(one.certify_id) in [store.url_of(one.key) for store in self.stores]
            if one.username in self.erased:
                figures.erased += 1
                in_a_message = any(each.face[:100].encode() in messages for each in (one, rival))
                if in_a_message or urls[one.certify_id] or any(store.get(one.key) for store in self.stores):
                    figures.leaked.append(number)
            elif number in self.rivals and has_url and self.in_every_store(rival):
                figures.replaced += 1
            elif has_url and self.in_every_store(one) and (number not in self.rivals or rival.body in dead):
                figures.stored += 1
            elif self.body(number) in dead and not has_url:
                figures.dead += 1
            else:
                figures.lost.append(number)
        return figures


def _without_error(body: bytes) -> bytes:
    with contextlib.suppress(ValueError):
        return body.replace(json.dumps(json.loads(body)["lastError"]).encode(), b"null")
    return body
