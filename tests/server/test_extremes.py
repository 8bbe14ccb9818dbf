"""Requests at the stated limits, in combination. `--extremes` and `--extremes-seed` make a longer or another run."""

import json
import re
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import pytest

from infercore.models.hub import tokenizer_folder
from infercore.server.pooled import MAX_INPUTS
from tests.support import processes
from tests.support.checkpoints import write_checkpoint
from tests.support.encoders import write_encoder
from tests.support.extremes import ROUTES, Extremes, dumped

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Only Linux caps a process's data.")]

VOCABULARY, CONTEXT = 49_152, 16_384
ROOM_BYTES = 3 * 2**29
LONGEST_HOLD_S = 0.1


class Watched:
    def __init__(self, server, holds):
        self.server, self._holds = server, holds

    def send(self, path, body, copies=1):
        """Return the statuses, and the longest that the event loop was held: by its own thread, and by any."""

        def once(_):
            response = self.server.http.request("PUT" if path == "/api" else "POST", path, content=body, timeout=900)
            assert response.status_code in (200, 400, 413, 429), response.text[:500]
            assert not any(sign in response.content for sign in (b"server_error", b"api_error", b":NaN", b",NaN"))
            return response.status_code

        self._holds[:] = 0
        with ThreadPoolExecutor(copies) as pool:
            statuses = list(pool.map(once, range(copies)))
        assert self.server.http.get("/health").is_success
        return statuses, *self._holds.tolist()


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A real tokenizer and chat template, on a model so small that it gets through the longest prompts."""
    folder = tmp_path_factory.mktemp("extremes")
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1, "hidden_size": 32}
    model = write_checkpoint(folder / "model", **sizes, num_attention_heads=1, num_key_value_heads=1, eos_token_id=2)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_folder("HuggingFaceTB/SmolLM2-135M-Instruct") / name, model)
    embedder, reranker = write_encoder(folder / "embed"), write_encoder(folder / "rerank", reranks=True)
    models = (model, "--add-model", embedder, "--add-model", reranker)
    holds = np.memmap(folder / "holds", np.float64, "w+", shape=2)
    command = [sys.executable, "-m", "tests.support.watched_server", str(folder / "holds"), str(ROOM_BYTES)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "COMMAND", command)
        with processes.serving(*models, "--engine", "native", "--threads", 1, "--memory", "300MiB") as server:
            patch.undo()
            yield Watched(server, holds)


def test_every_route_with_a_body_is_covered(watched):
    paths = watched.server.http.get("/openapi.json").json()["paths"]
    assert {path for path, methods in paths.items() if methods.keys() - {"get"}} == ROUTES.keys()


def chat_with_calls(count):
    return {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * count}]}


MANY = {"prompt": [f"{index}" for index in range(128)], "max_tokens": 2}
REPORTED = {
    "bad words": (lambda: MANY | {"bad_words": [f"{index:03}{'x' * 253}" for index in range(256)]}, 1, 200),
    "emoji": (lambda: {"prompt": "\U0001f600" * 1_000_000}, 6, 400),
    "banned ids": (lambda: MANY | {"banned_token_ids": [100] * 2**18}, 1, 200),
    "tool calls": (lambda: chat_with_calls(320_000), 1, 413),
    "fewer tool calls": (lambda: chat_with_calls(200_000), 1, 400),
    "empty prompts": (lambda: {"prompt": [[]] * 1_390_000}, 1, 413),
    "many documents of ids": (lambda: {"prompt": "a", "documents": [[100] * 1024] * 256}, 1, 200),
    "a document for every answer": (lambda: {"prompt": "a", "n": 128, "documents": ["b " * 16_000]}, 1, 200),
}


@pytest.mark.parametrize("case", REPORTED)
def test_a_request_that_is_known_to_be_costly(watched, case):
    make, copies, status = REPORTED[case]
    body = {"max_tokens": 2} | make()
    statuses, held, _ = watched.send(
        "/v1/chat/completions" if "messages" in body else "/v1/completions", dumped(body), copies
    )
    assert statuses == [status] * copies
    assert held < LONGEST_HOLD_S


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed", "/v1/rerank"])
def test_the_most_texts_in_the_largest_body_are_pooled(watched, path):
    texts = [f"{index}{'a b ' * 250}" for index in range(MAX_INPUTS)]
    body = {"query": "a", "documents": texts, "return_documents": True} if "rerank" in path else {"input": texts}
    statuses, held, _ = watched.send(path, dumped(body | {"truncate": True}))
    assert statuses == [200]
    assert held < LONGEST_HOLD_S


@pytest.mark.timeout(4 * 3600)
def test_each_request_is_served_or_refused_and_none_holds_the_event_loop(watched, request):
    first, runs, outcomes = request.config.getoption("extremes_seed"), [], Counter()
    for seed in range(first, first + request.config.getoption("extremes")):
        dice, path = Random(seed), list(ROUTES)[seed % len(ROUTES)]
        body, sizes = Extremes(dice, VOCABULARY, CONTEXT).body(path)
        statuses, held, by_any = watched.send(path, body, dice.choice([1, 1, 1, 1, 4]))
        outcomes.update(statuses)
        runs.append((held, by_any, f"seed {seed}, {path}, {statuses}, with these bytes: {json.dumps(sizes)}"))
    for index, holder in enumerate(("its own thread", "any thread")):
        for run in sorted(runs, key=lambda run: -run[index])[:5]:
            print(f"The loop was held {1000 * run[index]:.0f} ms by {holder}: {run[2]}")
    peak = re.search(r"VmHWM:\s*(.*)", Path(f"/proc/{watched.server.process.pid}/status").read_text())[1]
    print(f"Statuses: {dict(outcomes)}. Peak memory: {peak}.")
    assert max(runs)[0] < LONGEST_HOLD_S, max(runs)
    assert outcomes.keys() >= {200, 400}
