"""Installs the release on a clean system with the commands in the docs, and then upgrades and removes it.

It needs root, debootstrap and systemd-nspawn.
"""

import argparse
import os
import platform
import re
import shutil
import time
from pathlib import Path

from . import servers
from .app import Verification
from .machine import USER, Machine
from .process import wait_for
from .world import ROOT, World

INSTALL_PAGE = ROOT / "docs/install.md"
FIRST_MESSAGE = (ROOT / "README.md", "From the package to a stored message")
OPERATING = (INSTALL_PAGE, "An operator's commands")
EXPIRING = (INSTALL_PAGE, "Expiring every night")
ARCHIVE = (INSTALL_PAGE, "From the archive")

DIST = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "dist"
WORKER, EXPIRE = "identity-uploader", "identity-uploader-expire"
# The message in the docs.
TEST, TEST_MATERIAL = Verification("test-1", "test"), b"{}"

# rpm does not know what dpkg has installed, hence --nodeps.
RPM = f"rpm --nodeps -v /home/{USER}/*.rpm"
UPGRADE = {"deb": f"dpkg --install /home/{USER}/*.deb", "rpm": f"{RPM} --reinstall"}
REMOVE = {"deb": f"dpkg --purge {WORKER}", "rpm": f"rpm --erase {WORKER}"}

# What a person does in the editor. sudoedit gives it copies, whose names start like the originals'.
EDITOR = """#!/bin/bash
set -e
for file; do
  case $file in
    --) ;;
    *.toml) sed -i -E -f /answers/config.sed "$file" ;;
    *) name=${file##*/}; cat "/answers/${name%.*}" >"$file" ;;
  esac
done
"""


def say(text: str) -> None:
    print(text, flush=True)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: found {found!r}, not {wanted!r}")


def block(page: Path, heading: str) -> list[str]:
    """The lines of the first `sh` block under this heading."""
    found = re.search(rf"^#+ {re.escape(heading)}\n(?:[^#\n].*\n|\n)*?```sh\n((?:.*\n)*?)```", page.read_text(), re.M)
    if not found:
        raise SystemExit(f"{page} has no sh block under the heading {heading!r}")
    return found[1].splitlines()


def follow(machine: Machine, lines: list[str]) -> str:
    return machine.run("\n".join(["export EDITOR=/answers/editor", "set -v", *lines]), USER)


def unit(machine: Machine, name: str, setting: str) -> str:
    return machine.run(f"systemctl show --value --property={setting} {name}")


def prepare(machine: Machine, world: World) -> None:
    """Gives the user the release, and the answers for the editor."""
    arch = platform.machine()
    for pattern in (f"*_{'amd64' if arch == 'x86_64' else 'arm64'}.deb", f"*.{arch}.rpm", f"*-{arch}-linux.tar.gz"):
        (file,) = DIST.glob(pattern)
        shutil.copy(file, machine.path(f"/home/{USER}"))
    machine.write("/usr/local/share/ca-certificates/rig.crt", world.stack.certificates.ca.read_text())
    machine.run("update-ca-certificates")

    edits = ["/^(kind|bucket|region|endpoint) =/d", "s/^# material_days.*/material_days = 30/"]
    for store in world.settings["store"]:
        # By name, so that the resolver runs in the sandbox too.
        endpoint = store["endpoint"].replace("127.0.0.1", "localhost")
        values = f'kind = "s3"\\nbucket = "{store["bucket"]}"\\nendpoint = "{endpoint}"'
        edits.append(f'/^name = "{store["name"]}"/a {values}')
    answers = {
        "config.sed": "\n".join(edits),
        "rabbitmq_url": world.settings["rabbitmq"]["url"],
        "postgres_url": world.settings["postgres"]["url"],
        **dict.fromkeys(["cos_secret_id", "oss_access_key_id"], servers.ACCESS_KEY),
        **dict.fromkeys(["cos_secret_key", "oss_access_key_secret"], servers.SECRET_KEY),
    }
    for name, text in answers.items():
        machine.write(f"/answers/{name}", f"{text}\n")
    machine.write("/answers/editor", EDITOR, 0o755)


def store_another(world: World, certify_id: str) -> Verification:
    world.app.send(verification := Verification(certify_id, size=1_000_000))
    world.wait_until_stored(verification)
    return verification


def first_message(machine: Machine, world: World, kind: str) -> None:
    apt, *rest = block(*FIRST_MESSAGE)
    install = {"deb": [apt], "rpm": [f"sudo {RPM} --install"], "archive": block(*ARCHIVE)}[kind]
    world.app.add_rows([TEST])
    say(output := follow(machine, install + rest))
    expect("the stored copies", [store.get(TEST.key) for store in world.stores], [TEST_MATERIAL] * 2)
    expect("`show` gives the row's URL", str(world.app.url(TEST)) in output, True)


def sandbox(machine: Machine) -> None:
    say("The worker runs in its sandbox, and neither user can read the other's secrets.")
    pid = unit(machine, WORKER, "MainPID")
    expect("its user", machine.run(f"stat -c %U /proc/{pid}"), WORKER)
    expect("its privileges", machine.run(f"grep -cE '^(NoNewPrivs:.1|CapBnd:.0+)$' /proc/{pid}/status"), "2")
    # The container has filters of its own.
    own, inherited = (int(machine.run(f"grep Seccomp_filters /proc/{n}/status | cut -f2")) for n in (pid, 1))
    expect("its system calls are filtered", own > inherited, True)
    expect("SCHED_BATCH is allowed", "SCHED_BATCH" in machine.run(f"chrt --pid {pid}"), True)
    write = machine.ask(f"nsenter --mount --target={pid} touch /etc/{WORKER}/config.toml")
    expect("its folder is read-only", "Read-only file system" in write, True)
    for user, other in ((WORKER, EXPIRE), (EXPIRE, WORKER)):
        read = machine.ask(f"runuser -u {user} cat /etc/{other}/secrets/cos_secret_key")
        expect(f"{user} is refused", "Permission denied" in read, True)


def restarts(machine: Machine, world: World) -> None:
    say("systemd leaves a worker alone during an outage, replaces a frozen one, and gives up on a bad configuration.")
    world.stack.postgres.kill()
    machine.run(f"timeout 20 systemctl restart {WORKER}")
    time.sleep(35)  # Longer than WatchdogSec.
    expect("restarts during an outage", unit(machine, WORKER, "NRestarts"), "0")
    world.stack.postgres.start()
    world.app.disconnect()
    machine.run(f"systemctl kill --signal=STOP {WORKER}")
    wait_for("the watchdog", lambda: unit(machine, WORKER, "NRestarts") == "1", every=1)
    store_another(world, "after-freeze")

    machine.run(f"systemctl stop {WORKER}")
    expect("a stop", unit(machine, WORKER, "Result"), "success")
    machine.run(f"echo mistake >>/etc/{WORKER}/config.toml; systemctl start {WORKER} || true")
    expect("the state after exit 2", unit(machine, WORKER, "SubState"), "failed")
    machine.run(f"sed -i '$d' /etc/{WORKER}/config.toml; systemctl start {WORKER}")


def timer(machine: Machine, world: World) -> None:
    say("The timer expires old material, and keeps the rest.")
    old = store_another(world, "old")
    world.app.sql("UPDATE identity_uploader_ledger SET claimed_at = now() - interval '31 d' WHERE certify_id = 'old'")
    say(follow(machine, block(*OPERATING) + block(*EXPIRING)))
    expect("the old material is there before the timer", world.in_every_store(old), True)
    machine.write(f"/etc/systemd/system/{EXPIRE}.timer.d/now.conf", "[Timer]\nOnActiveSec=1\nRandomizedDelaySec=0\n")
    machine.run(f"systemctl daemon-reload; systemctl restart {EXPIRE}.timer")
    wait_for("expire to end", lambda: unit(machine, EXPIRE, "ExecMainExitTimestamp"), 120, every=1)
    expect("its exit status", unit(machine, EXPIRE, "ExecMainStatus"), "0")
    expect("the old copies", [store.get(old.key) for store in world.stores], [None] * 2)
    expect("the new copies", [store.get(TEST.key) for store in world.stores], [TEST_MATERIAL] * 2)


def upgrade_and_remove(machine: Machine, world: World, kind: str) -> None:
    def configuration() -> str:
        return machine.run(f"find /etc/{WORKER} /etc/{EXPIRE} -printf '%p %u %m\\n' -type f -exec md5sum {{}} \\;")

    say("An upgrade keeps the configuration, and restarts the worker only if it runs.")
    machine.run(f"man -w {WORKER} {WORKER}-check; source /usr/share/bash-completion/completions/{WORKER}")
    before, pid = configuration(), unit(machine, WORKER, "MainPID")
    machine.run(UPGRADE[kind])
    expect("the worker is a new process", unit(machine, WORKER, "MainPID") not in (pid, "0"), True)
    expect("the units", machine.ask(f"systemctl is-enabled {WORKER} {EXPIRE}.timer").split(), ["enabled"] * 2)
    store_another(world, "after-upgrade")
    machine.run(f"systemctl stop {WORKER}; {UPGRADE[kind]}")
    expect("a stopped worker", unit(machine, WORKER, "ActiveState"), "inactive")
    expect("the configuration", configuration(), before)

    say("A removal stops both units, and keeps the configuration and the secrets.")
    machine.run(f"systemctl start {WORKER}; {REMOVE[kind]}")
    expect("the units", machine.ask(f"systemctl is-active {WORKER} {EXPIRE}.timer").split(), ["inactive"] * 2)
    expect("files left", machine.run(f"find /usr /etc/systemd ! -type d -name '*{WORKER}*'"), "")
    expect("the configuration", configuration(), before)


def try_one(stack: servers.Stack, kind: str) -> None:
    say(f"\n== {kind}")
    # The binary is the container's, so this world starts none.
    with World(stack, Path()) as world, Machine(world.folder / "root") as machine:
        try:
            prepare(machine, world)
            first_message(machine, world, kind)
            timer(machine, world)
            sandbox(machine)
            if kind == "deb":  # It takes over a minute, and the units are the same in all three.
                restarts(machine, world)
            if kind != "archive":
                upgrade_and_remove(machine, world, kind)
        except Exception:
            say(machine.ask(f"journalctl --lines=40 --unit={WORKER} --unit={EXPIRE}"))
            raise


def main() -> None:
    kinds = ["deb", "rpm", "archive"]
    parser = argparse.ArgumentParser(prog="scripts/try-package", description=__doc__)
    parser.add_argument("kind", nargs="?", choices=kinds, help="try only this one")
    chosen = parser.parse_args().kind
    if os.geteuid() != 0 or not (shutil.which("debootstrap") and shutil.which("systemd-nspawn")):
        parser.error("run it as root, with debootstrap and systemd-nspawn installed")
    if not (DIST / "SHA256SUMS").exists():
        parser.error("run scripts/release first")
    servers.exit_on_signals()
    with servers.stack() as stack:
        for kind in [chosen] if chosen else kinds:
            try_one(stack, kind)
    say("\nAll passed.")


if __name__ == "__main__":
    main()
