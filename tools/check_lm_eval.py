"""Runs a small task through lm-eval, with its `local-completions` model on a server and with its `hf` model."""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.servers import INFERCORE, server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOLERANCE = 1e-3
QUESTIONS = [  # the first answer is the right one
    ("The capital of France is", ["Paris", "a kind of cheese", "Rome"]),
    ("Water freezes when it gets very", ["cold", "loud and bright", "hot"]),
    ("Two plus two equals", ["four", "seventeen thousand", "five"]),
    ("A spider has this many legs:", ["eight", "two", "six or so"]),
    ("In Japanese, Tokyo is written", ["東京", "Zürich 😀", "京都"]),
    # After the right answer the model ends its turn, which a server must still count as its one new token.
    ("<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nThe answer is", ["yes.", "no", "maybe not"]),
]
_TASKS: dict[str, dict[str, Any]] = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "answers", "doc_to_target": 0},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{answers[0]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False, "temperature": 0},
    },
}


def _responses(folder: Path, kind: str, arguments: str) -> dict[str, list[Any]]:
    options = ["--model", kind, "--model_args", arguments, "--device", "cpu", "--batch_size", "4", "--log_samples"]
    options += ["--tasks", ",".join(_TASKS), "--include_path", str(folder), "--output_path", str(folder / kind)]
    subprocess.run([sys.executable, "-m", "lm_eval", *options], check=True)
    samples = {task: next((folder / kind).rglob(f"samples_{task}_*.jsonl")).read_text("utf-8") for task in _TASKS}
    return {
        task: [response for line in text.splitlines() for response in json.loads(line)["filtered_resps"]]
        for task, text in samples.items()
    }


def main() -> None:
    with TemporaryDirectory() as scratch:
        data = (folder := Path(scratch)) / "questions.json"
        data.write_text(json.dumps([{"question": question, "answers": answers} for question, answers in QUESTIONS]))
        source = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
        for task, settings in _TASKS.items():
            shared = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test", "doc_to_text": "question"}
            (folder / f"{task}.yaml").write_text(json.dumps({"task": task, **shared, **settings}))
        with server(*INFERCORE, "serve", "--model", MODEL, "--dtype", "float32") as client:
            url = client.base_url.join("/v1/completions")
            ours = _responses(
                folder, "local-completions", f"model={MODEL},base_url={url},tokenizer_backend=huggingface"
            )
        theirs = _responses(folder, "hf", f"pretrained={MODEL},dtype=float32")
    pairs = list(zip(ours["choose"], theirs["choose"], strict=True))
    gap = max(abs(float(mine[0]) - float(other[0])) for mine, other in pairs)
    agrees = ours["write"] == theirs["write"] and all(mine[1] == other[1] for mine, other in pairs)
    print(
        f"{len(pairs)} log-likelihoods differ by at most {gap:.1e}. Greedy marks and written answers agree: {agrees}."
    )
    sys.exit(gap > TOLERANCE or not agrees)


if __name__ == "__main__":
    main()
