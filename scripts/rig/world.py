"""One application, two buckets, and the real binary configured for them."""

import contextlib
import json
import os
import secrets
import subprocess
import urllib.error
import urllib.request
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import quote

import tomli_w
from psycopg.rows import namedtuple_row

from .app import App, Verification
from .metadata import Metadata
from .process import Process, free_port, listening, wait_for
from .proxy import Line, Listener, Proxy
from .servers import ACCESS_KEY, SECRET_KEY, Minio, Stack
from .standin import StandIn

ROOT = Path(__file__).resolve().parents[2]
L = TypeVar("L", bound=Listener)


def build(*options: str, source: Path = ROOT) -> Path:
    """Builds the worker, unless IDENTITY_UPLOADER names a binary."""
    if given := os.environ.get("IDENTITY_UPLOADER"):
        return Path(given).resolve()
    argv = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics", *options]
    lines = subprocess.run(argv, cwd=source, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return next(Path(path) for line in lines if (path := json.loads(line).get("executable")))


class Store(Protocol):
    def settings(self) -> dict[str, object]: ...
    def url_of(self, key: str) -> str: ...
    def get(self, key: str) -> bytes | None: ...


class Bucket:
    """A new bucket in a MinIO server."""

    def __init__(self, server: Minio, name: str) -> None:
        self.server, self.name, self.s3 = server, name, server.s3
        self.s3.create_bucket(Bucket=name)

    def settings(self) -> dict[str, object]:
        return {"kind": "s3", "endpoint": self.server.url, "bucket": self.name}

    def url_of(self, key: str) -> str:
        return f"{self.server.url}/{self.name}/{quote(key)}"

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(self.s3.exceptions.NoSuchKey):
            return bytes(self.s3.get_object(Bucket=self.name, Key=key)["Body"].read())
        return None

    def put(self, key: str, content: bytes) -> None:
        self.s3.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key: str) -> None:
        self.s3.delete_object(Bucket=self.name, Key=key)

    def keys(self) -> list[str]:
        found = self.s3.list_objects_v2(Bucket=self.name).get("Contents", [])
        return [item["Key"] for item in found if "/_probe/" not in item["Key"]]


class Worker(Process):
    port: int

    def http(self, path: str) -> tuple[int, str]:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=30) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    def metric(self, series: str) -> float | None:
        lines = self.http("/metrics")[1].splitlines()
        return next(
            (float(line.split()[-1]) for line in lines if line.startswith(f"identity_uploader_{series} ")), None
        )

    def count(self, outcome: str) -> int:
        return int(self.metric(f'messages_total{{outcome="{outcome}"}}') or 0)

    def wait_for_count(self, outcome: str, count: int) -> None:
        self.wait_until(f"{count} {outcome}", lambda: self.count(outcome) >= count)

    def wait_until_ready(self) -> None:
        self.wait_until("readiness", lambda: listening(self.port) and self.http("/readyz")[0] == 200)

    def wait_until_idle(self, because: str) -> None:
        self.wait_until(because, lambda: listening(self.port) and because in self.http("/readyz")[1])


class World(contextlib.ExitStack):
    """Change `settings` before starting a worker or a command. Closing it ends all that it started."""

    def __init__(self, stack: Stack, binary: Path) -> None:
        super().__init__()
        self.stack, self.binary, self.name = stack, binary, f"app{secrets.token_hex(4)}"
        self.folder = stack.folder / self.name
        self.folder.mkdir()
        self.app = App(stack, self.name)
        self.callback(self.app.disconnect)
        self.env: dict[str, str] = {}
        self.prefix: list[str] = []  # A program that starts the binary, such as `prlimit`.
        self.processes: list[Process] = []
        self.settings: dict[str, Any] = {
            **{section: {} for section in ("worker", "retry", "upload", "outbox", "log")},
            "rabbitmq": {"url": stack.broker.url},
            "postgres": {"url": stack.postgres.url(self.name, stack.database_port)},
            "tls": {"ca_file": str(stack.certificates.ca)},
        }
        self.use_stores([Bucket(server, self.name) for server in stack.minios])

    def use_stores(self, stores: Sequence[Store]) -> None:
        keys = {"access_key": ACCESS_KEY, "secret_key": SECRET_KEY}
        self.stores: Sequence[Any] = stores
        self.settings["store"] = [
            {"name": name, **store.settings(), **keys} for name, store in zip(("cos", "oss"), stores, strict=False)
        ]

    def stand_ins(self, kinds: Sequence[str] = ("s3", "s3")) -> list[StandIn]:
        stores = [self._own(StandIn(self.stack.certificates, kind)) for kind in kinds]
        self.use_stores(stores)
        return stores

    def use_instance_role(self, index: int, lifetime: int = 3600) -> Metadata:
        """Has this stand-in's keys come from a metadata service on loopback."""
        service, settings = self._own(Metadata(self.stores[index], lifetime)), self.settings["store"][index]
        del settings["access_key"], settings["secret_key"]
        settings |= service.settings()
        return service

    def use_encryption(self) -> Path:
        """Returns the new key's file."""
        self.run("keygen", file := self.folder / "age.key")
        self.settings["encryption"] = {"identity_file": str(file)}
        return file

    def put_behind(self, line: Line, *indexes: int) -> None:
        """Has the requests to these stand-ins, or to all, cross `line`. Their URLs stay."""
        for index in indexes or range(len(self.stores)):
            store = self.stores[index]
            endpoint = f"https://127.0.0.1:{self._own(Proxy(store.port, up=line)).port}"
            self.settings["store"][index] |= {"endpoint": endpoint, "public_url": store.url_of("")}

    def proxy_broker(self, up: Line | None = None, down: Line | None = None) -> Proxy:
        proxy = self._own(Proxy(self.stack.broker.port, up, down))
        self.settings["rabbitmq"]["url"] = self.stack.broker.url_at(proxy.port)
        return proxy

    def proxy_database(self, up: Line | None = None, down: Line | None = None) -> Proxy:
        proxy = self._own(Proxy(self.stack.database_port, up, down))
        self.settings["postgres"]["url"] = self.stack.postgres.url(self.name, proxy.port)
        return proxy

    def _own(self, listener: L) -> L:
        self.callback(listener.close)
        return listener

    def declare(self) -> None:
        self.app.declare(self.settings["retry"].get("delay_ms", 10000))

    def write_config(self, **more: object) -> Path:
        path = self.folder / f"config-{secrets.token_hex(4)}.toml"
        path.write_text(tomli_w.dumps({**self.settings, **more}))
        return path

    def spawn(self, *arguments: object, config: Path | None = None) -> Worker:
        """Starts a command in the background."""
        argv = [*self.prefix, self.binary, "--config", config or self.write_config(), *arguments]
        process = Worker(argv, self.folder / f"{arguments[0]}-{len(self.processes)}.log", self.env)
        self.callback(process.kill)
        self.processes.append(process)
        return process

    def start(self, wait: bool = True) -> Worker:
        port = free_port()
        worker = self.spawn("run", config=self.write_config(http={"listen": f"127.0.0.1:{port}"}))
        worker.port = port
        if wait:
            worker.wait_until_ready()
        return worker

    def run(
        self, *arguments: object, status: int | None = 0, stdin: bytes = b"", config: Path | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs a command to its end, which must be `status`."""
        argv = [str(part) for part in (self.binary, "--config", config or self.write_config(), *arguments)]
        # Linux shares the CPU by session. In ours, the command's threads would starve the stand-ins that it calls.
        result = subprocess.run(
            argv, input=stdin, capture_output=True, env=self.env, cwd=self.folder, timeout=600, start_new_session=True
        )
        if status is not None and result.returncode != status:
            raise AssertionError(
                f"{arguments} exited with {result.returncode}:\n{(result.stdout + result.stderr).decode()[-3000:]}"
            )
        return result

    def json(self, *arguments: object, **options: Any) -> list[Any]:
        return [json.loads(line) for line in self.run("--json", *arguments, **options).stdout.splitlines()]

    def held(self, state: str) -> list[Any]:
        statement = "SELECT * FROM identity_uploader_held WHERE state = %s ORDER BY id"
        return self.app.db.cursor(row_factory=namedtuple_row).execute(statement, [state]).fetchall()

    def wait_for_dead(self, count: int = 1) -> list[Any]:
        return wait_for(f"{count} dead letters", lambda: len(dead := self.held("dead")) >= count and dead or None)

    def owed(self) -> int:
        return int(self.app.value("SELECT count(*) FROM identity_uploader_owed"))

    def in_every_store(self, verification: Verification) -> bool:
        return all(store.get(verification.key) == verification.material for store in self.stores)

    def wait_for_urls(self, count: int) -> None:
        wait_for(f"{count} URLs", lambda: self.app.urls() >= count, 120)

    def wait_for_copies(self, count: int) -> None:
        """On a busy machine a store can answer late, and then its copy comes after the URL."""
        self.wait_for_urls(count)
        wait_for("the owed copies", lambda: not self.owed())

    def wait_until_stored(self, *verifications: Verification) -> None:
        """Waits until each has its URL, and its exact bytes in every store."""
        for each in verifications:
            wait_for(f"{each} to be stored", partial(self.is_stored, each))

    def is_stored(self, verification: Verification) -> bool:
        return bool(self.app.url(verification)) and self.in_every_store(verification)
