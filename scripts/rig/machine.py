"""A clean Debian system with its own systemd, in a container that shares this machine's loopback."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import psutil

from .install import CACHE
from .process import Process

SUITE, PACKAGES = "bookworm", "systemd,dbus,sudo,ca-certificates,man-db,rpm"
USER = "engineer"


def _clean_root() -> Path:
    root = CACHE / f"{SUITE}+{PACKAGES.replace(',', '+')}"
    if not root.exists():
        print(f"Installing Debian into {root}", flush=True)
        unfinished = root.with_suffix(".unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        argv = ["debootstrap", "--variant=minbase", f"--include={PACKAGES}", SUITE, str(unfinished)]
        subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
        unfinished.rename(root)
    return root


class Machine(contextlib.AbstractContextManager["Machine"]):
    """Has one ordinary user, who may use sudo."""

    def __init__(self, root: Path) -> None:
        self.root = root
        subprocess.run(["cp", "-a", _clean_root(), root], check=True)
        # With no DNS, a store that still has its vendor's address cannot be reached.
        self.write("/etc/nsswitch.conf", "passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
        self.write("/etc/hosts", "127.0.0.1 localhost machine\n")
        self.write("/etc/hostname", "machine\n")
        self.write(f"/etc/sudoers.d/{USER}", f"{USER} ALL=(ALL) NOPASSWD: ALL\n")

    def __enter__(self) -> "Machine":
        options = ["--register=no", "--keep-unit", "--link-journal=no", "--console=passive"]
        self._container = Process(["systemd-nspawn", "-bD", self.root, *options], self.root.with_suffix(".log"), {})
        try:
            self._init = self._container.wait_until("systemd", self._find_init)
            self._container.wait_until("the boot", lambda: self.ask("systemctl is-system-running") == "running")
            self.run(f"useradd --create-home {USER}")
        except BaseException:
            self._container.kill()
            raise
        return self

    def __exit__(self, *_error: object) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._container.stop()
        self._container.kill()

    def _find_init(self) -> int | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._container.pid).children()
            return next((child.pid for child in children if child.name() == "systemd"), None)
        return None

    def path(self, inside: str) -> Path:
        return self.root / inside.lstrip("/")

    def write(self, inside: str, text: str, mode: int = 0o644) -> None:
        self.path(inside).parent.mkdir(parents=True, exist_ok=True)
        self.path(inside).write_text(text)
        self.path(inside).chmod(mode)

    def _shell(self, script: str, user: str) -> subprocess.CompletedProcess[str]:
        argv = ["nsenter", "--all", f"--target={self._init}", "runuser", "--login", user, "--shell=/bin/bash"]
        return subprocess.run(
            [*argv, "-c", f"set -eo pipefail\n{script}"],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )

    def ask(self, script: str) -> str:
        """What it prints, whatever its exit status."""
        return self._shell(script, "root").stdout.strip()

    def run(self, script: str, user: str = "root") -> str:
        """What it prints. Every command in it must succeed."""
        result = self._shell(script, user)
        if result.returncode:
            raise AssertionError(f"exit {result.returncode} from:\n{script}\n\n{result.stdout}")
        return result.stdout.strip()
