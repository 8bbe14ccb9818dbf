"""Runs llama.cpp's converter. It has a process of its own, where its `gguf` package shadows the installed one."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path


def convert(converter, commands):
    """Run the converter in the folder `converter` with each list of arguments. Importing it is most of the time."""
    command = [sys.executable, "-m", __name__, str(converter), json.dumps(commands, default=str)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[2], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert done.returncode == 0, done.stderr[-4000:]


def _run(converter, commands):
    sys.path.insert(0, converter)
    script = runpy.run_path(os.path.join(converter, "convert_hf_to_gguf.py"))
    find = script["get_model_class"]

    def without_vocabulary(*arguments, **options):
        """It takes only the tokenizers of published models."""
        found = find(*arguments, **options)
        writer = getattr(found, "Ministral3Model", found)  # Mistral 3's class hands all its work to this one
        writer.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
        return found

    script["main"].__globals__["get_model_class"] = without_vocabulary
    for arguments in commands:
        sys.argv[1:] = arguments
        script["main"]()


if __name__ == "__main__":
    _run(sys.argv[1], json.loads(sys.argv[2]))
