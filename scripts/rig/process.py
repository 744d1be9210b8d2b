"""Child processes, free ports, and waiting on conditions."""

import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

_reservations: list[socket.socket] = []


def wait_for(what: str, check: Callable[[], T | None], seconds: float = 60, every: float = 0.05) -> T:
    """The first true value of check()."""
    deadline = time.monotonic() + seconds
    while not (value := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(every)
    return value


def succeeds(action: Callable[[], object], *errors: type[Exception]) -> bool:
    try:
        action()
    except errors:
        return False
    return True


def listening(port: int) -> bool:
    return succeeds(lambda: socket.create_connection(("127.0.0.1", port), 1).close(), OSError)


def free_port() -> int:
    """A port below the ephemeral range, which no other rig on this machine will pick."""
    while True:
        port, reservation = (
            random.SystemRandom().randrange(20000, 32000),
            socket.socket(type=socket.SOCK_DGRAM),
        )
        with contextlib.suppress(OSError), socket.socket() as probe:
            reservation.bind(("127.0.0.1", port))
            probe.bind(("127.0.0.1", port))
            _reservations.append(reservation)
            return port
        reservation.close()


def peak_megabytes(pid: int) -> float:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return 0.0


class Process:
    """A child that writes to a log file, and inherits no proxy or credential of the caller's."""

    def __init__(self, argv: Sequence[object], log: Path, env: Mapping[str, object], **options: Any) -> None:
        self.log_file = log
        base = {"PATH": os.environ["PATH"], "HOME": log.parent, "LANG": "C.UTF-8", "TZ": "UTC"}
        with log.open("ab") as output:
            self.child = subprocess.Popen(
                [str(argument) for argument in argv],
                env={name: str(value) for name, value in {**base, **env}.items()},
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.pid = self.child.pid

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    @property
    def running(self) -> bool:
        return self.child.poll() is None

    def wait_until(self, what: str, check: Callable[[], T | None], seconds: float = 60) -> T:
        """Like wait_for, but gives up as soon as the process has ended."""

        def checked() -> T | None:
            was_running, value = self.running, check()
            if not value and not was_running:
                raise RuntimeError(f"{self.log_file.stem} exited with {self.child.returncode}:\n{self.log[-2000:]}")
            return value

        return wait_for(what, checked, seconds)

    def wait_for_log(self, text: str, count: int = 1, seconds: float = 60) -> None:
        self.wait_until(f"{text!r} in the log", lambda: self.log.count(text) >= count, seconds)

    def signal_all(self, number: int) -> list[psutil.Process]:
        """Signals it and its descendants, some of which leave its process group."""
        family = []
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.running:
                family = [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(number)
        return family

    def stop(self, number: int = signal.SIGTERM, seconds: float = 60) -> int:
        self.child.send_signal(number)
        return self.child.wait(seconds)

    def kill(self) -> None:
        # Stopped first, so that nothing forks between the listing and the kill.
        self.signal_all(signal.SIGSTOP)
        family = self.signal_all(signal.SIGKILL)
        self.child.wait()
        wait_for("its children to go", lambda: not any(map(_alive, family)))


def _alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
