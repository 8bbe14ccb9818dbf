"""Requests to the Hugging Face Hub: the user's proxies and certificates, retries, and errors that say what to do."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants

from infercore.contract import ModelError

logger = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_PATIENCE_S = 10
_WAITS_S = (1, 2, 4, 8)
_LONGEST_WAIT_S = 60
_TRANSIENT = (408, 429, 500, 502, 503, 504)


def adopt_variables() -> None:
    """Restate the settings of other programs in the only spelling that the Hub's clients, httpx and Xet, read."""
    for name, value in list(os.environ.items()):
        if name.lower() in ("all_proxy", "http_proxy", "https_proxy") and value.startswith("socks://"):
            os.environ[name] = value.replace("socks", "socks5", 1)
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or ""
    if os.path.exists(bundle):
        os.environ.setdefault("SSL_CERT_DIR" if os.path.isdir(bundle) else "SSL_CERT_FILE", bundle)


def ask(problem: str, request: Callable[[], _Result]) -> _Result:
    """Make the request, and again while the Hub is busy. Any failure is a ModelError that begins with `problem`."""
    adopt_variables()
    waits = iter(_WAITS_S)
    while True:
        try:
            return request()
        except ModelError:
            raise
        except Exception as error:  # the classes depend on which HTTP library this huggingface_hub uses
            response = getattr(error, "response", None)
            if response is None or response.status_code not in _TRANSIENT or (wait := next(waits, None)) is None:
                raise ModelError(f"{problem}: {_reason(error)}.") from error
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                wait = min(int(asked), _LONGEST_WAIT_S)
            logger.warning("The Hub answered %d. Trying again in %d s.", response.status_code, wait)
            time.sleep(wait)


def read_range(repository: str, revision: str, file: str, start: int, length: int) -> bytes:
    """huggingface_hub downloads only whole files, and would read all of one that a mirror sent in place of a range."""
    span = f"{start}-{start + length - 1}"
    with _get(repository, revision, file, Range=f"bytes={span}") as response:
        is_range = response.headers.get("Content-Range", "").startswith(f"bytes {span}/")
        data = _take(response.iter_bytes(), bytearray(), length + 1) if is_range else b""
    if len(data) != length:
        raise OSError("it did not answer with the range that was asked for")
    return data


@contextmanager
def beginning_of(repository: str, revision: str, file: str) -> Iterator[Callable[[int], bytes]]:
    """Yield a function that gives the file's first so many bytes. It needs no ranges, and hangs up on the rest."""
    with _get(repository, revision, file) as response:
        chunks, received = response.iter_bytes(), bytearray()
        yield lambda length: _take(chunks, received, length)


@contextmanager
def _get(repository: str, revision: str, file: str, **headers: str) -> Iterator[Any]:
    """The client keeps the user's token from the host that a redirect leads to."""
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # it is slow to import

    url = huggingface_hub.hf_hub_url(repository, file, revision=revision)
    headers |= build_hf_headers() | {"Accept-Encoding": "identity"}
    with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=_PATIENCE_S) as response:
        yield response.raise_for_status()


def _take(chunks: Iterator[bytes], received: bytearray, length: int) -> bytes:
    while len(received) < length and (chunk := next(chunks, None)) is not None:
        received += chunk
    return bytes(memoryview(received)[:length])


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import (  # it imports an HTTP client, which is slow
        HFValidationError,
        LocalEntryNotFoundError,
    )

    if isinstance(error, HFValidationError):
        return "it does not have the form of an id"
    if constants.HF_HUB_OFFLINE:
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, LocalEntryNotFoundError):  # its own words only guess at the cause
        error = error.__cause__ or error
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the Hub answered {status}. Check the name, and set HF_TOKEN if the model is private or gated"
    if status in _TRANSIENT:
        return f"the Hub answered {status}. Try again later"
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in reason:
        return f"{reason}. If your network has its own certificate authority, set SSL_CERT_FILE to its bundle"
    names = ("hf_endpoint", "all_proxy", "http_proxy", "https_proxy", "ssl_cert_file")
    settings = sorted(name for name, value in os.environ.items() if name.lower() in names and value)
    return f"{reason}. Check {', '.join(settings)}" if settings else reason
