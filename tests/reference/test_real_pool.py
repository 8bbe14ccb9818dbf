"""Three real models on one server."""

import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import ollama
import psutil
import pytest

from tests.support.processes import serving

pytestmark = pytest.mark.slow

CHAT, EMBED = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = (CHAT, "--add-model", EMBED, "--add-model", RERANK, "--threads", 1)
FACTS = ["Bees make honey.", "Oslo is the capital of Norway.", "Paris is the capital of France.", "Rain is wet."]
QUESTION = "What is the capital of France?"
MIB = 2**20


def test_langchain_embeds_reranks_and_chats_by_either_api():
    with serving(*MODELS) as server:
        app = [sys.executable, "-m", "tests.support.langchain_app", server.url, CHAT, EMBED, RERANK, QUESTION, *FACTS]
        rounds = map(json.loads, subprocess.check_output(app).splitlines())
    assert [(found, best, "Paris" in answer) for found, best, answer in rounds] == [(FACTS[1:3], FACTS[2], True)] * 2


def test_with_memory_for_two_of_three_200_mixed_requests_from_8_clients_succeed_inside_it():
    def client(seed):
        draw = random.Random(seed)
        with ollama.Client(server.url) as own:
            for _ in range(25):
                if (model := draw.choice([CHAT, EMBED, RERANK])) == CHAT:
                    messages = [{"role": "user", "content": QUESTION}]
                    *_, last = own.chat(CHAT, messages, options={"num_predict": 8}, stream=True)
                    assert last.eval_count > 0
                elif model == EMBED:
                    assert len(own.embed(EMBED, FACTS * 4).embeddings) == 16
                else:
                    body = {"model": RERANK, "query": QUESTION, "documents": FACTS}
                    assert server.http.post("/v1/rerank", json=body).json()["results"][0]["index"] == 2

    def watch():
        while not has_ended.wait(0.02):
            memory, status = process.memory_info(), server.cluster()
            loaded = sum(each["state"] == "loaded" for each in status["models"])
            seen.append((memory.rss - memory.shared, status["pool"]["used_bytes"], loaded))

    budget, seen, has_ended = 330 * MIB, [], threading.Event()
    with serving(*MODELS, "--memory", budget, "--max-context", 512) as server, ThreadPoolExecutor(9) as pool:
        process, watching = psutil.Process(server.process.pid), pool.submit(watch)
        try:
            assert len([*pool.map(client, range(8))]) == 8
        finally:
            has_ended.set()
        watching.result()
        models = server.cluster()["models"]
    resident, used, loaded = map(max, zip(*seen, strict=True))
    print(f"Of {budget // MIB} MiB, {used // MIB} were granted and {resident // MIB} resident.")
    print("Loads:", [each["loads"] for each in models])
    assert (sum(each["requests"] for each in models), loaded) == (200, 2)
    assert max(resident, used) <= budget
