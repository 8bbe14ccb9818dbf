import os
import subprocess
import sys
from dataclasses import fields

import pytest

from infercore import SamplingParams
from tests.support.processes import STATEFUL, serving

pytestmark = pytest.mark.slow

# Most requests would be refused for their model's name, and so test nothing else.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        del case.body["model"]
"""


@pytest.fixture(scope="module")
def server():
    with serving(*STATEFUL, "--max-context", 600, "--engine-option", "reply=Hello.") as started:
        yield started


def test_the_document_explains_every_control(server):
    document = server.http.get("/openapi.json").json()
    properties = document["components"]["schemas"]["ChatRequest"]["properties"]
    for name in {field.name for field in fields(SamplingParams)} - {"logprobs", "prompt_logprobs"}:
        assert properties[name]["description"]
    assert {"/api", "/v1/messages/count_tokens", "/v1/responses", "/tokenize"} < set(document["paths"])


def test_schemathesis_finds_no_server_error_and_no_reply_that_the_document_lacks(server, tmp_path, pytestconfig):
    (tmp_path / "hooks.py").write_text(HOOKS)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    done = subprocess.run(
        [
            *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks),
            *("--max-examples", str(pytestconfig.getoption("examples")), "--phases", "fuzzing", "--seed", "1"),
            *("--suppress-health-check", "all", "--no-color"),
        ],
        cwd=tmp_path,
        env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path), "NO_PROXY": "*"},
        capture_output=True,
        text=True,
        check=False,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert " done: " in server.log.read_text()
    assert server.http.post("/v1/completions", json={"prompt": "Hi"}).json()["choices"][0]["text"] == "Hello."
