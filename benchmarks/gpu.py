"""Checks the torch engine on a GPU, and times it against its targets. It downloads nothing.

Run it from the repository's root, with nothing else running: python -m benchmarks.gpu
To try the benchmark itself without a GPU: python -m benchmarks.gpu --only speed --device cpu --tiny
"""

import argparse
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_speed.rows import pick
from benchmarks.gpu_speed.session import Session

SHAPES = Path(__file__).with_name("shapes")
# Each option's shape, and the one that --tiny takes.
DEFAULTS = {
    "large": ("llama-3-8b", "tiny"),
    "small": ("llama-3.2-1b", "tiny"),
    "moe": ("qwen3-30b-a3b-12-layers", "tiny-moe"),
    "hybrid": ("qwen3.5-2b", "tiny-hybrid"),
}


def run_tests(device: str) -> bool:
    """The plugin's own tests, and then each kind of layer and cache on its tuned path, against `transformers`."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--device", device]
    caches = ["tests/reference/test_cache_kinds.py", "tests/reference/test_disk_cache_on_engines.py", "-k", "paged"]
    statuses = [subprocess.call([*command, *each]) for each in (["plugins/infer_torch", "tests/engine"], caches)]
    return not any(statuses)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--device", choices=["cuda", "mps", "cpu"], default="mps" if sys.platform == "darwin" else "cuda"
    )
    parser.add_argument("--only", choices=["tests", "precision", "speed"])
    for name, (shape, _) in DEFAULTS.items():
        parser.add_argument(f"--{name}", metavar="FOLDER", help=f"a config.json in place of {shape}")
    parser.add_argument("--tiny", action="store_true", help="tiny shapes and little work, whose speeds mean nothing")
    parser.add_argument("--engine-option", action="append", default=[], metavar="NAME=VALUE")
    speed = parser.add_argument_group("speed")
    speed.add_argument("--rows", default="", metavar="PATTERN", help="a regex for the names of the rows to time")
    speed.add_argument("--runs", type=int, default=3)
    speed.add_argument("--profile", type=Path, metavar="DIR", help="write each row's kernels to profile.txt there")
    speed.add_argument("--timeout", type=float, default=240, help="seconds for a load. A run has a quarter of that.")
    speed.add_argument("--memory", type=float, metavar="GB", help="load no more than this at once")
    speed.add_argument("--engine", default="torch")
    speed.add_argument("--dtype", default="bfloat16")
    options = parser.parse_args()
    if options.runs < 1 or not pick(options.rows):
        parser.error("--runs must be at least 1, and --rows must match some of:\n" + "\n".join(map(str, pick(""))))
    return options


def main() -> None:
    options = parse()
    folders = {name: getattr(options, name) or str(SHAPES / each[options.tiny]) for name, each in DEFAULTS.items()}
    passed, engine_options = True, dict(each.split("=", 1) for each in options.engine_option)
    if options.only != "speed":  # which has no need to wait for torch in this process
        import torch

        from benchmarks.gpu_precision import check_precisions

        if options.device == "cuda" and not torch.cuda.is_available():
            raise SystemExit(f"torch {torch.__version__} finds no CUDA device.")
        if options.only != "precision":
            passed &= run_tests(options.device)
        if options.only != "tests":
            passed &= check_precisions(folders["small"], options.device, engine_options)
    if options.only in (None, "speed"):
        settings = {name: getattr(options, name) for name in ("engine", "device", "dtype")}
        settings["engine_options"] = engine_options
        session = Session(folders, settings, options.runs, options.timeout, options.profile)
        most_bytes = options.memory and int(options.memory * 1e9)
        passed &= session.run(pick(options.rows, tiny=options.tiny), pick("", tiny=options.tiny), most_bytes)
    if not passed:
        raise SystemExit("A check failed.")


if __name__ == "__main__":
    main()
