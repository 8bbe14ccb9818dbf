"""The output file: a record for each request, in order. It is also all that a run needs to resume."""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from infercore.cli.batch.lines import Line
from infercore.contract import ConfigError, RequestError, SamplingParams, Tokenizer, TokenLogprob
from infercore.frontend import Choice, Result
from infercore.frontend.pieces import token_texts
from infercore.server.offline import finite

VERSION = 1

_SHAPES_ANSWERS = ("model", "tokenizer", "chat_template", "dtype", "quantize")


def settings_digest(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> str:
    """Of what the command line adds to each request. The machine and its limits may change between runs."""
    shaping = [settings.get(name) for name in _SHAPES_ANSWERS]
    shaping += filter(None, map(settings.get, ("kv_cache", "lora")))  # without these, it stays that of a released file
    text = json.dumps([shaping, defaults], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def record_of(line: Line, settings: str, fields: dict[str, Any]) -> bytes:
    head = {"version": VERSION, "line": line.number, "digest": line.digest, "settings": settings}
    text = json.dumps(head | fields, ensure_ascii=False)
    for separator in "\x85\u2028\u2029":  # some readers would end a line at these
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text.encode(errors="backslashreplace") + b"\n"


def failure_fields(error: RequestError) -> dict[str, Any]:
    return {"error": {"message": str(error), "param": error.param, "code": error.code}}


async def result_fields(result: Result, params: SamplingParams, tokenizer: Tokenizer) -> dict[str, Any]:
    async def scored(tokens: Sequence[int], scores: Sequence[TokenLogprob | None]) -> list[dict[str, Any]]:
        return [
            {"token": token, "text": text, "logprob": score and finite(score.logprob)}
            | ({"top": [[other, finite(logprob)] for other, logprob in score.top]} if score and score.top else {})
            for token, text, score in zip(tokens, await token_texts(tokenizer, tokens), scores, strict=True)
        ]

    async def answer(choice: Choice) -> dict[str, Any]:
        extras = {key: value for key, value in choice.message.items() if key not in ("role", "content")}
        if params.logprobs is not None:
            extras["logprobs"] = await scored(choice.tokens, choice.logprobs)
        return {"text": choice.text, "finish_reason": choice.finish_reason, **extras}

    choices = [await answer(choice) for choice in result.choices]
    fields = choices[0] | ({"choices": choices} if len(choices) > 1 else {})
    if params.prompt_logprobs is not None:
        fields["prompt_logprobs"] = await scored(result.prompt_tokens, [None, *result.prompt_logprobs])
    if params.documents:
        fields["documents_used"] = result.documents_used
    return fields | {"usage": asdict(result.usage)}


def resume(file: BinaryIO, path: Path, lines: Iterator[Line], settings: str) -> tuple[int, int]:
    """Return how many of `lines` the file has answered, and how many of those were refused.

    A last record that was cut off is removed. Nothing else is ever changed.
    """
    _lock(file, path)
    file.seek(0)
    done = refused = end = 0
    for data in file:
        if data.strip():
            line = next(lines, None)
            head = record_of(line, settings, {})[:-2] if line else b"\n"
            if not data.endswith(b"\n") and data[: len(head)] == head[: len(data)]:
                break
            record = _read(data, path)
            if line is None or record.get("digest") != line.digest:
                where = "fewer requests" if line is None else f"another line {line.number}"
                raise ConfigError(
                    f"The input has {where} than {path} was made from. Give another --output, or remove it."
                )
            if record.get("settings") != settings:
                raise ConfigError(
                    f"{path} was made with another model or other options. Repeat those, or give another --output."
                )
            done, refused = done + 1, refused + ("error" in record)
        end += len(data)
    file.truncate(end)
    return done, refused


def _read(data: bytes, path: Path) -> dict[str, Any]:
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        record = None
    if not (isinstance(record, dict) and "digest" in record and data.endswith(b"\n")):
        raise ConfigError(f"{path} holds something other than infercore's results. Give another --output.")
    if record.get("version") != VERSION:
        raise ConfigError(f"{path} has results of version {record.get('version')!r:.20}. Upgrade infercore.")
    return record


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}.") from None
        except OSError:  # some network file systems have no locks
            pass
