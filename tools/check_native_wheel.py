"""Checks an installed wheel of the native engine: it has all its platform's kernels, and answers with no compiler."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import infercore_native
from infercore_native.compiler import INSTRUCTION_SETS, libraries_of
from infercore_native.libraries import usable_instructions

QUESTION = (
    "run",
    "What is the capital of France?",
    "--model",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "--temperature",
    "0",
)


def main() -> None:
    folder, machine = Path(infercore_native.__file__).with_name("lib"), platform.machine().replace("arm64", "aarch64")
    libraries = libraries_of([each for each in INSTRUCTION_SETS if each.machine == machine])
    if missing := [each.name for each in libraries if not (folder / f"{each.name}.so").exists()]:
        raise SystemExit(f"The wheel lacks {', '.join(missing)}.")
    with TemporaryDirectory() as empty:
        env = os.environ | {"PATH": empty, "CC": "no-such-compiler", "INFERCORE_CACHE_DIR": empty}
        choices = [[], *(["--engine-option", f"instructions={each.name}"] for each in usable_instructions(Path(empty)))]
        for options in choices:
            command = [sys.executable, "-m", "infercore", *QUESTION, *options]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            print(done.stderr + done.stdout)
            if "on the native engine" not in done.stderr or "Paris" not in done.stdout:
                raise SystemExit("The native engine did not give that answer.")


if __name__ == "__main__":
    main()
