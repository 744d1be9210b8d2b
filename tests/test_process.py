"""The process as a supervisor sees it: signals, notices, endpoints, TLS and its log."""

import contextlib
import os
import re
import resource
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
from support import batch

from rig.app import Verification
from rig.process import Process, free_port, wait_for
from rig.servers import ACCESS_KEY, BROKER_PASSWORD, DATABASE_PASSWORD, SECRET_KEY
from rig.world import ROOT, Worker


@pytest.fixture
def busy(world, app):
    """A worker with 4 uploads in flight, and 16 more messages behind them."""
    (store,) = world.stand_ins(["s3"])
    world.settings["worker"] |= {"threads": 4, "shutdown_grace_ms": 3000}
    worker = world.start()
    store.hold.clear()
    app.send(*batch(20))
    wait_for("uploads", lambda: store.held == 4)
    yield worker, store
    store.hold.set()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_what_is_in_flight_and_takes_no_more(app, busy, number):
    worker, store = busy
    worker.child.send_signal(number)
    wait_for("intake to stop", lambda: not app.consumers())
    store.hold.set()

    assert worker.child.wait(60) == 0
    assert app.urls() == 4
    wait_for("the rest to be back", lambda: app.depth() == 16)


def test_the_grace_period_ends_and_nothing_is_lost(app, busy):
    assert busy[0].stop() == 0
    assert app.urls() == 0
    wait_for("all to be back", lambda: app.depth() == 20)


def test_a_second_signal_exits_at_once(app, busy):
    worker, _ = busy
    worker.child.send_signal(signal.SIGTERM)
    worker.wait_for_log("stopping")
    assert worker.stop() == 1
    wait_for("all to be back", lambda: app.depth() == 20)


def start_under(world, *wrapper):
    """Starts a worker through a program that changes its process first."""
    port = free_port()
    argv = [*wrapper, world.binary, "--config", world.write_config(http={"listen": f"127.0.0.1:{port}"}), "run"]
    worker = Worker(argv, world.folder / f"run-{port}.log", {})
    worker.port = port
    world.callback(worker.kill)
    return worker


def test_sighup_stops_it_unless_its_parent_ignores_that(world, app):
    plain, detached = start_under(world, "env", "--default-signal=HUP"), start_under(world, "nohup")
    plain.wait_until_ready(), detached.wait_until_ready()
    detached.child.send_signal(signal.SIGHUP)
    assert plain.stop(signal.SIGHUP) == 0

    app.send(one := Verification("c1"))
    world.wait_until_stored(one)
    assert "stopping" not in detached.log and detached.stop() == 0


def test_a_log_that_nobody_reads_stops_neither_the_work_nor_a_shutdown(world, app):
    world.stand_ins()
    world.run("migrate")
    world.declare()
    argv = [world.binary, "--config", world.write_config(), "run"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as child, contextlib.ExitStack() as cleanup:
        cleanup.callback(child.kill)

        def overfill(first):
            """Dead letters' lines fill the pipe and the worker's own megabyte."""
            app.flood(b"not json %d" % number for number in range(first, first + 8000))
            wait_for("them", lambda: app.value("SELECT count(*) FROM identity_uploader_held") == first + 8000)

        overfill(0)
        assert any(b"log lines were dropped" in line for line in child.stderr)
        overfill(8000)
        app.send(one := Verification("c1"))
        world.wait_until_stored(one)
        child.terminate()
        assert child.wait(60) == 0


def test_the_limit_on_open_files_is_raised_or_else_named(world):
    worker = start_under(world, "prlimit", "--nofile=64:1024")
    worker.wait_until_ready()
    assert resource.prlimit(worker.pid, resource.RLIMIT_NOFILE) == (1024, 1024)

    refused = start_under(world, "prlimit", "--nofile=200")
    assert refused.child.wait(60) == 2 and "open files, and the hard limit is 200" in refused.log


def test_running_out_of_open_files_passes(world, app):
    world.stand_ins()
    proxy = world.proxy_database()
    worker = world.start()
    limits = resource.prlimit(worker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    proxy.cut()
    app.send(one := Verification("c1"))
    with socket.create_connection(("127.0.0.1", worker.port)):
        worker.wait_for_log('outage began service=http cause="Too many open files')
        worker.wait_for_log("PostgreSQL is unavailable: cannot connect: Too many open files")
    resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, limits)

    world.wait_until_stored(one)
    worker.wait_until_ready()


def test_idle_http_clients_cannot_use_up_its_open_files(world):
    worker = world.start()
    before = psutil.Process(worker.pid).num_fds()
    with contextlib.ExitStack() as clients:
        for _ in range(100):
            clients.enter_context(socket.create_connection(("127.0.0.1", worker.port)))
        assert worker.http("/healthz") == (200, "ok\n")
        assert psutil.Process(worker.pid).num_fds() < before + 70


def test_tls_to_the_broker_and_the_database_carries_large_messages(world, app):
    broker, ca = world.stack.broker, world.stack.certificates.ca
    world.settings["rabbitmq"]["url"] = broker.url_at(broker.tls_port, "amqps")
    world.settings["postgres"]["url"] += f"?sslmode=verify-full&sslrootcert={ca}"
    world.start()
    app.send(one := Verification("c1", size=8_000_000))
    app.publish(Verification("no-row", size=8_000_000).body)

    world.wait_until_stored(one)
    assert world.wait_for_dead()[0].retry_count == 4
    ours = "application_name = 'identity-uploader' AND datname = current_database()"
    # A connection that has carried a large message is closed, so for a moment there may be none.
    each_is_tls = f"SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE {ours}"
    assert wait_for("a connection", lambda: app.sql(each_is_tls)) == [(True,)]


def test_unknown_certificates_are_refused_everywhere(world):
    broker = world.stack.broker
    world.settings["rabbitmq"]["url"] = broker.url_at(broker.tls_port, "amqps")
    world.settings["postgres"]["url"] += "?sslmode=require"
    del world.settings["tls"]

    failures = {row["check"]: row["detail"] for row in world.json("check", status=1) if row["result"] == "FAIL"}
    assert [*failures] == ["rabbitmq login", "postgres login", "cos write", "oss write"]
    assert all("UnknownIssuer" in detail for detail in failures.values())


@pytest.mark.parametrize(
    ("mode", "trusted", "status"), [("verify-ca", True, 0), ("verify-ca", False, 1), ("verify-full", True, 1)]
)
def test_verify_ca_forgives_the_name_alone(world, mode, trusted, status):
    url = world.settings["postgres"]["url"].replace("127.0.0.1", "other.localhost")
    root = world.stack.certificates.ca if trusted else "system"
    world.settings["postgres"]["url"] = f"{url}?hostaddr=127.0.0.1&sslmode={mode}&sslrootcert={root}"
    del world.settings["tls"]
    assert (b"certificate" in world.run("migrate", status=status).stderr) == bool(status)


def test_the_most_verbose_log_holds_no_material_and_no_secret(world, app):
    stores = world.stand_ins(["cos", "oss"])
    world.settings["log"]["level"] = "trace"
    world.settings["store"][0]["session_token"] = "rig-session-token"
    world.env["RUST_LOG"] = "trace"
    worker, one = world.start(), Verification("c1", "line\nbreak")
    app.send(one)
    worker.wait_for_count("stored", 1)
    quoted = f'"{one.face}"'.encode()
    app.flood([quoted, one.body[:-30], one.body.replace(b"}}", b"}"), one.body.replace(b'"c1"', b'"no-row"')])
    app.sql("INSERT INTO mq_message (content, routing_key) VALUES (%s, 'unbound')", one.body.decode())
    world.wait_for_dead(4)
    for store in stores:
        store.mode = "403"
    app.send(Verification("c2"))
    world.wait_for_dead(5)

    commands = [
        ["check"],
        ["status"],
        ["show", "c1"],
        ["dlq", "list"],
        ["dlq", "show", "1"],
        ["verify"],
        ["publish"],
    ]
    results = [world.run(*command, status=None, stdin=quoted) for command in commands]
    said = worker.log + worker.http("/metrics")[1] + "".join((each.stdout + each.stderr).decode() for each in results)
    said += str(app.sql("SELECT last_error FROM identity_uploader_held UNION SELECT last_error FROM mq_message"))
    secrets = [ACCESS_KEY, SECRET_KEY, BROKER_PASSWORD, DATABASE_PASSWORD, "rig-session-token", "Signature="]
    assert [leak for leak in [one.face[:12], Verification("c2").face[:12], *secrets] if leak in said] == []
    assert "[DEBUG] stored" in worker.log
    assert all(re.match(r"\d{4}-\d\d-\d\dT\S+Z \[[A-Z]+\] ", line) for line in worker.log.splitlines())


def test_its_threads_share_one_heap_and_run_as_a_batch_job(world):
    worker = psutil.Process(world.start().pid)

    policy = os.SCHED_BATCH if worker.nice() == 0 else os.sched_getscheduler(0)
    assert {os.sched_getscheduler(thread.id) for thread in worker.threads()} == {policy}
    # glibc reserves 64 MB of addresses for each further heap.
    assert max(part.size for part in worker.memory_maps(grouped=False) if part.perms == "---p") < 32 << 20


def test_an_operators_niceness_is_kept(world):
    worker = start_under(world, "nice", "-n", 5)
    worker.wait_for_log("consuming")

    assert psutil.Process(worker.pid).nice() == min(os.nice(0) + 5, 19)


def test_systemd_is_told_of_readiness_life_and_the_end(world):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(path := str(world.folder / "notify"))
        systemd.settimeout(60)
        world.env["NOTIFY_SOCKET"] = path
        worker, heard = world.start(wait=False), []
        while heard.count("WATCHDOG=1") < 2 or "STATUS=consuming" not in heard:
            heard.append(systemd.recv(4096).decode().strip())
        assert heard.index("READY=1") < heard.index("WATCHDOG=1")
        worker.child.terminate()
        while "STOPPING=1" not in heard:
            heard.append(systemd.recv(4096).decode().strip())
    assert worker.child.wait(60) == 0


def test_supervisord_restarts_after_a_kill_but_not_after_exit_2(world, app):
    config, log = world.write_config(), world.folder / "worker.log"
    program = re.sub("(?m)^user=.*", "", (ROOT / "deploy/supervisord.conf").read_text())
    program = program.replace("/usr/local/bin/identity-uploader", str(world.binary))
    program = program.replace("/etc/identity-uploader/config.toml", str(config))
    (world.folder / "supervisord.conf").write_text(
        "[supervisord]\nnodaemon=true\n" + program.replace("/var/log/identity-uploader.log", str(log))
    )
    supervisor = Process([shutil.which("supervisord"), "-c", "supervisord.conf"], world.folder / "supervisor.out", {})
    world.callback(supervisor.kill)

    def kill_once_consuming(times):
        wait_for("the worker", lambda: log.exists() and log.read_text().count("consuming") == times)
        app.send(one := Verification(f"c{times}"))
        world.wait_until_stored(one)
        if times == 2:
            config.write_text("nonsense")
        psutil.Process(supervisor.pid).children()[0].kill()

    kill_once_consuming(1)
    kill_once_consuming(2)
    supervisor.wait_for_log("exit status 2; expected")
    assert supervisor.stop() == 0
    assert supervisor.log.count("spawned") == 3
