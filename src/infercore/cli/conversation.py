"""Prompts from the terminal, and answers to it."""

import importlib
import io
import json
import logging
import re
import sys
import time
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from infercore.cli import piped
from infercore.cli.files import read_text
from infercore.cli.interrupts import interruptible
from infercore.cli.terminal import printable
from infercore.contract import Message, RequestError, SamplingParams
from infercore.llm import LLM

logger = logging.getLogger(__name__)


def converse(
    settings: dict[str, Any],
    params: SamplingParams,
    prompt: str | None,
    system: str | None,
    *,
    raw: bool,
    scores: bool,
    stdin: bool | None,
) -> None:
    """`stdin` says whether to read standard input. With None, a prompt waits for it only briefly."""
    has_stdin, deadline = sys.stdin is not None and stdin is not False, time.monotonic() + piped.PATIENCE_S
    if prompt is None and not has_stdin:
        raise RequestError("There is no prompt, and no input to read one from.")
    if has_stdin and (stdin or (prompt is None and not sys.stdin.isatty())):
        prompt, has_stdin = _after_input(prompt or "", raw), False
    if (prompt == "" and not (params.add_bos or params.suffix)) or (prompt is None and scores):
        raise RequestError("The prompt is empty.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can say things that this locale cannot
    history: list[Message] | None = None if raw else [] if system is None else [{"role": "system", "content": system}]
    with interruptible():
        llm = LLM(**settings)
    with llm:
        if prompt is not None and has_stdin and piped.has_input(deadline - time.monotonic()):
            prompt = _after_input(prompt, raw)
        if scores:
            (score,) = llm.score([prompt or ""], params)
            print(json.dumps(asdict(score) | {"total": score.total}))
        elif prompt is not None:
            _take_turn(llm, params, history, prompt)
        else:
            _chat(llm, params, history)


def _after_input(prompt: str, raw: bool) -> str:
    text = read_text(sys.stdin.buffer, "The input")
    return text + prompt if raw else "\n\n".join(filter(None, (re.sub("\r\n?", "\n", text).strip(), prompt)))


def _chat(llm: LLM, params: SamplingParams, history: list[Message] | None) -> None:
    with suppress(ImportError):
        importlib.import_module("readline")  # gives input() line editing
    opening = list(history or ())
    logger.info("Ctrl-C stops an answer, /clear starts a new chat, and Ctrl-D leaves.")
    while True:
        try:
            line = input(">>> " if sys.stdout.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            print(file=sys.stderr)
            return
        try:
            if line.strip() == "/clear":
                history = None if history is None else list(opening)
            elif line.strip():
                _take_turn(llm, params, history, line)
        except KeyboardInterrupt:
            pass
        except RequestError as error:
            is_full = error.code == "context_length_exceeded" and len(history or ()) > len(opening)
            logger.error("error: %s%s", printable(str(error)), " Or start a new chat with /clear." if is_full else "")


def _take_turn(llm: LLM, params: SamplingParams, history: list[Message] | None, text: str) -> None:
    """Print the answer to `text`, and add to `history` as much as was said. No history means no template."""
    question = {"role": "user", "content": text}
    pieces, calls, times, reason, has_reasoned, used = [], [], [], None, False, 0
    to_terminal = sys.stdout.isatty()
    started = time.perf_counter()
    try:
        with closing(llm.stream(text if history is None else [*history, question], params)) as deltas:
            for delta in deltas:
                print(printable(delta.text) if to_terminal else delta.text, end="", flush=True)
                print(printable(delta.reasoning_content), end="", file=sys.stderr, flush=True)
                pieces.append(delta.text)
                calls += [call.to_dict() for call in delta.tool_calls]
                has_reasoned |= bool(delta.reasoning_content)
                times += [time.perf_counter()] * len(delta.tokens)
                reason, used = delta.finish_reason, delta.documents_used
    finally:
        if has_reasoned:
            print(file=sys.stderr)
        if pieces:
            lines = [*[""] * (any(pieces) or not calls), *map(json.dumps, calls)]
            print("\n".join(lines), flush=True)
            if history is not None:
                history += [question, {"role": "assistant", "content": "".join(pieces)}]
    if params.documents:
        logger.info("%d of %d documents were used.", used, len(params.documents))
    if reason == "length" and len(times) != params.max_tokens:
        logger.warning("The answer reached the end of the context.")
    if len(times) > 1 and times[-1] > times[0]:
        speed = (len(times) - 1) / (times[-1] - times[0])
        logger.info("%d tokens at %.1f tokens/s, the first after %.2f s", len(times), speed, times[0] - started)
