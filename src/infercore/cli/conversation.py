"""Prompts from the terminal, and answers to it."""

import codecs
import importlib
import io
import logging
import re
import signal
import sys
import time
from contextlib import closing, suppress
from typing import Any

from infercore.cli.terminal import printable
from infercore.contract import Message, RequestError, SamplingParams
from infercore.llm import LLM

logger = logging.getLogger(__name__)

_MAX_PIPE_BYTES = 16 * 2**20


def converse(
    settings: dict[str, Any], params: SamplingParams, prompt: str | None, system: str | None, *, raw: bool
) -> None:
    if prompt is None and sys.stdin is None:
        raise RequestError("There is no prompt, and no input to read one from.")
    if prompt is None and not sys.stdin.isatty():
        prompt = _read_pipe()
        prompt = prompt if raw else re.sub("\r\n?", "\n", prompt).strip()
    if prompt == "":
        raise RequestError("The prompt is empty.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can say things that this locale cannot
    history: list[Message] | None = None if raw else [] if system is None else [{"role": "system", "content": system}]
    with _load(settings) as llm:
        if prompt is not None:
            _take_turn(llm, params, history, prompt)
        else:
            _chat(llm, params, history)


def _load(settings: dict[str, Any]) -> LLM:
    # A loading thread cannot be interrupted, and leaves no file half written. So Ctrl-C ends the process at once.
    handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        return LLM(**settings)
    finally:
        signal.signal(signal.SIGINT, handler)


def _read_pipe() -> str:
    data = sys.stdin.buffer.read(_MAX_PIPE_BYTES + 1)
    if len(data) > _MAX_PIPE_BYTES:
        raise RequestError(f"The input is larger than the limit of {_MAX_PIPE_BYTES} bytes.")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"The input is not UTF-8 text, from byte {error.start} on.") from None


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
    pieces, times, reason = [], [], None
    to_terminal = sys.stdout.isatty()
    started = time.perf_counter()
    try:
        with closing(llm.stream(text if history is None else [*history, question], params)) as deltas:
            for delta in deltas:
                print(printable(delta.text) if to_terminal else delta.text, end="", flush=True)
                pieces.append(delta.text)
                times += [time.perf_counter()] * len(delta.tokens)
                reason = delta.finish_reason
    finally:
        if pieces:
            print(flush=True)
            if history is not None:
                history += [question, {"role": "assistant", "content": "".join(pieces)}]
    if reason == "length" and len(times) != params.max_tokens:
        logger.warning("The answer reached the end of the context.")
    if len(times) > 1 and times[-1] > times[0]:
        speed = (len(times) - 1) / (times[-1] - times[0])
        logger.info("%d tokens at %.1f tokens/s, the first after %.2f s", len(times), speed, times[0] - started)
