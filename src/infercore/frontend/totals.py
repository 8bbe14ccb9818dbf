"""The limits that hold for a whole request: over all its prompts, times their answers."""

from dataclasses import dataclass

from infercore.contract import RequestError
from infercore.frontend.input_processor import Request

MAX_PROMPT_TOKENS = 2**21
MAX_LOGPROBS = 1_000_000
MAX_BIASES = 2**20  # each answer's travel with every step
# As objects, and again in a reply:
_TOKEN_BYTES, _DELTA_BYTES, _LOGPROB_BYTES, _BIAS_BYTES = 64, 512, 256, 24


@dataclass
class Totals:
    """What a request asks for, so far."""

    answers: int = 0
    tokens: int = 0
    logprobs: int = 0
    biases: int = 0

    def add(self, request: Request) -> None:
        """Count one more prompt, and raise a RequestError as soon as the whole is over a limit."""
        params, length = request.params, len(request.prompt.tokens)
        self.answers += params.n
        self.tokens += max(params.n, params.beam_width) * length
        self.biases += params.n * len(params.logit_bias)
        for alternatives, count in ((params.prompt_logprobs, length), (params.logprobs, request.max_length - length)):
            self.logprobs += 0 if alternatives is None else params.n * count * (1 + alternatives)
        if self.tokens > MAX_PROMPT_TOKENS and self.answers > 1:
            raise _over(f"has {self.tokens} prompt tokens", MAX_PROMPT_TOKENS, "the number of prompts or n", "prompt")
        if self.biases > MAX_BIASES:
            raise _over(f"has {self.biases} biases", MAX_BIASES, "the number of prompts, n or biases", "logit_bias")
        if self.logprobs > MAX_LOGPROBS:
            remedy = "max_tokens, n or the number of alternatives"
            raise _over(f"could return {self.logprobs} log-probabilities", MAX_LOGPROBS, remedy, "logprobs")


def held_bytes(request: Request, new_tokens: int) -> int:
    """Estimate the memory of a prompt's answers, while they hold so many generated tokens between them."""
    params = request.params
    scored, reported = (0 if each is None else 1 + each for each in (params.prompt_logprobs, params.logprobs))
    prompt = len(request.prompt.tokens) * (_TOKEN_BYTES + scored * _LOGPROB_BYTES)
    return params.n * (prompt + len(params.logit_bias) * _BIAS_BYTES) + new_tokens * (
        _DELTA_BYTES + reported * _LOGPROB_BYTES
    )


def _over(amount: str, limit: int, remedy: str, param: str) -> RequestError:
    return RequestError(
        f"Over its answers, the request {amount} or more, and the limit is {limit}. Lower {remedy}.", param
    )
