"""`infercore triton export`."""

import argparse
import os
import sys
from pathlib import Path

from infercore import ConfigError, EngineError
from infercore.llm import EngineFactory
from infercore.models import Checkpoint
from infercore_triton import repository
from infercore_triton.parameters import read_layers, write_machine

_LEASE_S = 30


def run(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    if wrong := [text for text in options.engine_option if "=" not in text]:
        raise ConfigError(f"--engine-option takes KEY=VALUE, not {wrong[0]!r}.")
    machine = {name: getattr(options, name) for name in ("engine", "threads", "memory")}
    machine["engine_options"] = dict(text.split("=", 1) for text in options.engine_option)
    try:  # all but the device, which the server may have and this machine not
        factory = EngineFactory(options.model, **machine, dtype=options.dtype, quantize=options.quantize)
    except EngineError:
        print("This machine lacks the engine, so only Triton will check its settings.", file=sys.stderr)
        factory = EngineFactory(options.model, engine="triton")
    if not isinstance(factory.model, Checkpoint) or options.engine == "triton":
        raise ConfigError(f"Triton can host only an engine that runs a checkpoint, and {factory.spec.name} does not.")
    if factory.model.pooler is not None:
        raise ConfigError(f"Triton can host only a model that generates, and {factory.config.model_id} does not.")
    path = os.path.expanduser(model := factory.config.model_id)
    if os.path.exists(path):  # the server has another working folder
        model = str(factory.model.folder) if os.path.isdir(path) else os.path.abspath(path)
    parameters = write_machine(machine | {"device": options.device})
    if options.contract == "stage":
        folder = options.repository / repository.checked_name(options.name or "infercore")
        repository.write_stage(folder, parameters | _of_stage(options, model, factory), force=options.force)
    else:
        folder = options.repository / repository.checked_name(options.name or "py-model")
        repository.write_fauxpilot(folder, parameters | _of_fauxpilot(options, model), force=options.force)
    print(f"Wrote {folder}. Triton's Python needs infercore-triton and the engine.", file=sys.stderr)


def _of_stage(options: argparse.Namespace, model: str, factory: EngineFactory) -> dict[str, str]:
    if options.dtype or options.quantize:
        raise ConfigError("A stage's client chooses the precision. Leave out --dtype and --quantize.")
    if not 1 <= (lease := _LEASE_S if options.lease is None else options.lease) <= 86_400:
        raise ConfigError(f"--lease must be from 1 to 86400 seconds, not {lease}.")
    parameters = {"model": model, "lease_seconds": str(lease)}
    if options.layers is not None:
        parameters["layers"] = "-".join(map(str, read_layers(options.layers, factory)))
    return parameters


def _of_fauxpilot(options: argparse.Namespace, model: str) -> dict[str, str]:
    if options.layers is not None or options.lease is not None:
        raise ConfigError("--layers and --lease are for a stage. FauxPilot's model is whole.")
    organisation, slash, name = model.rpartition("/")
    return {
        "org_name": organisation or slash,
        "model_name": name,
        "use_half": str(int(options.dtype == "float16")),
        "use_int8": str(int(options.quantize == "int8")),
        "use_auto_device_map": "1",
    }


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="infercore triton", description="Work with a Triton Inference Server.")
    about = "Write a model that runs infercore inside Triton's Python backend."
    export = parser.add_subparsers(dest="command", required=True).add_parser("export", help=about, description=about)
    add = export.add_argument
    add("repository", nargs="?", type=Path, default=Path("model_repository"), help="By default model_repository.")
    add("--contract", choices=["stage", "fauxpilot"], default="stage", help="Who calls it. By default stage.")
    add("--name", help="The model's name in Triton. By default infercore, or py-model for FauxPilot.")
    add("--force", action="store_true", help="Replace a model of that name.")
    add("--model", metavar="ID_OR_PATH", help="A Hugging Face id, or a folder that the server has too.")
    add("--engine", metavar="NAME", help="By default, the best that the server has.")
    add("--device", metavar="NAME", help="One of the server's.")
    add("--threads", metavar="N", type=int, help="By default, one for each of the server's cores.")
    add("--memory", metavar="SIZE", help="The most for weights and cache, like 4GiB.")
    add("--engine-option", metavar="KEY=VALUE", action="append", default=[], help="Repeatable.")
    add("--layers", metavar="FIRST-LAST", help="Host only these. By default, any that the client asks for.")
    add(
        "--lease", metavar="SECONDS", type=int, help=f"Free a silent client's caches after this. By default {_LEASE_S}."
    )
    add("--dtype", choices=["float16"], help="For FauxPilot: use_half.")
    add("--quantize", choices=["none", "int8"], help="For FauxPilot: use_int8.")
    return parser
