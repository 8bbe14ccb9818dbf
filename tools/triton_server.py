"""Installs a real Triton Inference Server for the tests, with no Docker: python tools/triton_server.py FOLDER

NVIDIA's nvidia-pytriton wheel holds Triton 2.51 and its Python backend, for Linux and Python 3.10 to 3.12.
FOLDER gets that, an environment for the hosted models that follows this checkout, and a program `tritonserver`.
"""

import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WHEEL = "nvidia-pytriton==0.7.0"
PYTHONS = ("3.12", "3.11", "3.10")
HOSTED = (".", "plugins/infer_onnx", "plugins/infer_triton")


def install(folder: Path) -> None:
    if sys.platform != "linux":
        raise SystemExit("This Triton server needs Linux.")
    if sysconfig.get_python_version() not in PYTHONS:
        for python in filter(None, (shutil.which(f"python{version}") for version in PYTHONS)):
            if subprocess.run([python, "--version"], capture_output=True, check=False).returncode == 0:
                raise SystemExit(subprocess.call([python, __file__, folder]))
        raise SystemExit(f"This Triton server needs one of these Pythons on the path: {', '.join(PYTHONS)}.")
    environment, server = folder / "python", folder / "wheel" / "pytriton" / "tritonserver"
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    pip = [str(environment / "bin" / "python"), "-m", "pip", "install", "--quiet", "--no-compile"]
    # With numpy 2, its Python backend says that it is ready and then returns empty tensors.
    subprocess.run([*pip, "numpy<2", *(f"--editable={ROOT / project}" for project in HOSTED)], check=True)
    if not server.exists():
        subprocess.run([*pip, "--no-deps", "--target", folder / "wheel", WHEEL], check=True)
    stub = server / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub"
    shutil.copy(stub, server / "backends" / "python")
    # The stub finds its Python by the path, and hangs unless it also finds that Python's library.
    variables = [f"PATH={environment / 'bin'}:/usr/bin:/bin", f"LD_LIBRARY_PATH={sysconfig.get_config_var('LIBDIR')}"]
    command = ["env", *variables, str(server / "bin" / "tritonserver"), f"--backend-directory={server / 'backends'}"]
    (program := folder / "tritonserver").write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    program.chmod(0o755)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    install(Path(sys.argv[1]).resolve())
