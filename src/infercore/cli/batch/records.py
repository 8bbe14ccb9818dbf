"""The output file: a record for each request, in order. It is also all that a run needs to resume."""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

from infercore.cli.batch.lines import Line
from infercore.contract import ConfigError, RequestError, SamplingParams, Tokenizer, TokenLogprob
from infercore.runtime import Choice, Result
from infercore.server.replies import finite
from infercore.text.pieces import token_texts

VERSION = 1

_BEGINNING = b'{"version": '


def record_of(line: Line, fields: dict[str, Any]) -> bytes:
    text = json.dumps({"version": VERSION, "line": line.number, "digest": line.digest, **fields}, ensure_ascii=False)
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


def resume(file: BinaryIO, path: Path, lines: Iterator[Line]) -> tuple[int, int]:
    """Take from `lines` those that `file` has answered. Return how many, and how many of them were refused.

    A last record that was cut off is removed. Nothing else is ever changed.
    """
    _lock(file, path)
    file.seek(0)
    done = refused = end = 0
    for data in file:
        if not data.endswith(b"\n") and _BEGINNING.startswith(data[: len(_BEGINNING)]):
            break
        end += len(data)
        if data.strip():
            record, line = _read(data, path), next(lines, None)
            if line is None or record.get("digest") != line.digest:
                where = "more results than the input has requests" if line is None else f"another line {line.number}"
                raise ConfigError(f"{path} is of an input with {where}. Give another --output, or remove it.")
            done, refused = done + 1, refused + ("error" in record)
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
