"""Fetches programs into the cache. Those from conda-forge take nothing but Python."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

CACHE = Path(os.environ["IDENTITY_UPLOADER_CACHE"])


def programs(*packages: str) -> Path:
    """The folder that holds the programs of these packages."""
    prefix = CACHE / "+".join(packages).replace("=", "-")
    with FileLock(CACHE / "install.lock"):
        if not (prefix / "installed").exists():
            print(f"Installing {', '.join(packages)} into {CACHE}", file=sys.stderr)
            # In a process of its own, since the installer leaves threads behind.
            subprocess.run([sys.executable, "-m", __name__, prefix, *packages], check=True)
            (prefix / "installed").touch()
    return prefix / "bin"


def promtool() -> Path:
    """conda-forge has none, so this is the one on PATH, or else Debian's, which is unpacked into the cache."""
    found = Path(shutil.which("promtool") or CACHE / "promtool/usr/bin/promtool")
    with FileLock(CACHE / "install.lock"), tempfile.TemporaryDirectory() as folder:
        if not found.exists():
            # With lists of its own, apt needs no root and changes nothing.
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={folder}", "-o", f"Dir::Cache={folder}"]
            subprocess.run([*apt, "update"], check=True)
            # It has a package of its own only in newer releases.
            subprocess.run(
                [*apt, "download", "?or(?exact-name(promtool),?exact-name(prometheus))"], cwd=folder, check=True
            )
            for package in Path(folder).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, CACHE / "promtool"], check=True)
    return found


async def _install(prefix: Path, packages: list[str]) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=CACHE / "index")
    records = await rattler.solve(
        ["conda-forge"], packages, gateway=gateway, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
    os._exit(0)  # Those threads can crash the interpreter as it shuts down.
