"""Where the kernels come from. `nox -s wheel` checks the wheel that is published."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest

from infercore import LLM, ConfigError
from infercore_native.compiler import INSTRUCTION_SETS
from plugins.infer_native.tests.calls import usable
from tests.support.damage import damage
from tests.support.processes import error_of, infercore

NO_COMPILER = {"CC": "no-such-compiler"}
X86_FLAGS = {  # as Linux names them
    "avx512-vnni": {"avx512bw", "avx512dq", "avx512vl", "avx512_vnni"},
    "avx-vnni": {"avx2", "avx_vnni"},
    "avx512": {"avx512bw", "avx512dq", "avx512vl"},
    "avx2": {"avx2", "fma", "f16c"},
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The environment of a wheel that was built with no compiler."""
    folder = tmp_path_factory.mktemp("plain")
    command = sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder
    subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | NO_COMPILER, check=True)
    with ZipFile(folder / "infercore_native-0.1.0-py3-none-any.whl") as wheel:
        wheel.extractall(folder)
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def run(tiny_llama):
    return lambda *further, env: infercore("run", "Hi", "--model", tiny_llama, "--max-tokens", 1, *further, env=env)


@pytest.mark.slow
def test_with_no_kernels_and_no_compiler_that_works_the_default_is_onnx(plain, run):
    assert "on the onnx engine" in run(env=plain | NO_COMPILER).stderr
    assert "on the onnx engine" in run(env=plain | {"CC": "cc -lno-such-library"}).stderr
    assert "x86-64 and 64-bit Arm" in error_of(run("--engine", "native", env=plain | {"CC": "true"}))
    assert "no C compiler" in error_of(run("--engine", "native", env=plain | NO_COMPILER))


@pytest.mark.slow
def test_with_no_kernels_they_are_compiled_once_and_again_if_damaged_and_a_wheels_own_need_no_compiler(
    plain, run, tmp_path
):
    quick = """sh -c 'exec cc "$@" -O0' cc"""
    env = plain | {"INFERCORE_CACHE_DIR": str(tmp_path), "CC": quick}
    assert "Compiling" in (said := run(env=env).stderr)
    assert "on the native engine" in said
    damage(next((tmp_path / "native/kernels").glob("features-*.so")))
    assert "Compiling" not in (said := run(env=env).stderr)
    assert "on the native engine" in said

    shutil.copytree(plain["PYTHONPATH"], site := tmp_path / "site")
    (site / "infercore_native/lib").mkdir()
    for path in (tmp_path / "native/kernels").glob("*.so"):
        path.rename(site / "infercore_native/lib" / f"{path.name.rsplit('-', 2)[0]}.so")
    assert "on the native engine" in run(env={"PYTHONPATH": str(site)} | NO_COMPILER).stderr


@pytest.mark.skipif(not psutil.LINUX or os.uname().machine != "x86_64", reason="It reads x86 Linux's list of flags.")
def test_it_finds_the_instruction_sets_that_the_system_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert usable() == [name for name, needed in X86_FLAGS.items() if needed <= flags]


def test_instructions_that_are_unknown_or_absent_are_refused_with_the_choices(tiny_llama):
    absent = next(each.name for each in INSTRUCTION_SETS if each.name not in usable())
    for name, said in (("sse", "one of best, avx512-vnni"), (absent, f"Choose from: {', '.join(usable())}")):
        with pytest.raises(ConfigError, match=said):
            LLM(tiny_llama, engine="native", engine_options={"instructions": name})
