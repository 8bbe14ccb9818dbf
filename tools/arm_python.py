"""Makes an aarch64 Python with infercore and its native engine, for qemu on an x86-64 Debian. It needs no root.

Usage: python tools/arm_python.py FOLDER. Then FOLDER/python runs it, on the CPU that $QEMU_CPU names.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
PACKAGES = ("python3", "libstdc++6")
PLATFORMS = ["linux_aarch64", "manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 37))]


def run(*command: object, **env: str) -> None:
    subprocess.run(list(map(str, command)), check=True, env=os.environ | env)


def unpack_python(system: Path) -> None:
    """From this machine's own package sources, with lists and downloads in a scratch folder."""
    with TemporaryDirectory() as scratch:
        for name in ("lists", "archives"):
            Path(scratch, name, "partial").mkdir(parents=True)
        settings = {"APT::Architecture": "arm64", "APT::Architectures::": "arm64", "Dir::State::status": os.devnull}
        settings |= {
            "Dir::State": scratch,
            "Dir::Cache": scratch,
            "Debug::NoLocking": "1",
            "APT::Sandbox::User": "root",
        }
        apt = "apt-get", "-qq", *(f"--option={name}={value}" for name, value in settings.items())
        run(*apt, "update")
        run(*apt, "install", "--download-only", "--no-install-recommends", *PACKAGES)
        for package in Path(scratch, "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", package, system)
    if not (system / "lib").exists():  # from Debian 13 on, it is only a link
        (system / "lib").symlink_to("usr/lib")


def install_infercore(site: Path, version: str) -> None:
    shutil.rmtree(site, ignore_errors=True)
    pip = sys.executable, "-m", "pip", "--quiet"
    with TemporaryDirectory() as wheels:
        folders = ROOT, ROOT / "plugins/infer_native", ROOT / "plugins/infer_gguf"
        run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, *folders, CC="aarch64-linux-gnu-gcc")
        target = "--target", site, "--python-version", version, *(f"--platform={each}" for each in PLATFORMS)
        options = "--only-binary=:all:", "--no-compile", "--no-warn-conflicts"
        run(*pip, "install", *target, *options, *Path(wheels).iterdir(), "pytest")  # infercore.testing imports it


def main(folder: Path) -> None:
    system, site, launcher = folder / "system", folder / "site", folder / "python"
    folder.mkdir(parents=True, exist_ok=True)
    if not launcher.exists():
        unpack_python(system)
    python = (system / "usr/bin/python3").resolve()
    install_infercore(site, python.name.removeprefix("python"))
    settings = f"PYTHONHOME={system}/usr", f"PYTHONPATH={site}", "PYTHONDONTWRITEBYTECODE="
    command = shlex.join(["env", *settings, "qemu-aarch64", "-L", str(system), str(python)])
    launcher.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    launcher.chmod(0o755)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
