"""Drives a whole model that has the tensors of FasterTransformer, or TensorRT-LLM's spelling of them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import numpy as np

from infercore import ConfigError, EngineError, RowOutput, TokenLogprob
from infercore.contract import Array, WholeRequest
from infercore_triton.client.server import Input, Server, Signature

_OPTION_INPUTS = {
    "temperature": ("temperature",),
    "top_k": ("runtime_top_k",),
    "top_p": ("runtime_top_p",),
    "min_p": ("runtime_min_p",),
    "seed": ("random_seed", "seed"),
    "ignore_eos": ("end_id",),
    "logprobs": ("is_return_log_probs", "return_log_probs"),
}
_ALWAYS = ("input_ids", "input_lengths", "request_output_len", "streaming", "exclude_input_in_output")
# What asks for nothing. It is sent only to a model that insists on the input.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("beam_width", "repetition_penalty", "len_penalty"), 1),
    **dict.fromkeys(("beam_search_diversity_rate", "start_id", "pad_id"), 0),
    **dict.fromkeys(("stop_words_list", "bad_words_list"), ((0,), (-1,))),
}
_CHOICE_STRIDE = 0x9E3779B97F4A7C15  # each of a prompt's answers needs a seed of its own


class Generator:
    """`honoured` has the sampling options for which the model declares an input."""

    def __init__(self, server: Server, signature: Signature) -> None:
        self._server, self._signature = server, signature
        inputs, outputs = signature.inputs, signature.outputs
        if not ({"input_ids", "request_output_len"} <= set(inputs) and {"output_ids", "sequence_length"} <= outputs):
            raise ConfigError(
                f"{server} is not a stage from 'infercore triton export', nor a model that takes input_ids and "
                "request_output_len and gives output_ids and sequence_length."
            )
        known = {*_ALWAYS, *_NEUTRAL, *(name for names in _OPTION_INPUTS.values() for name in names)}
        if unknown := [name for name, declared in inputs.items() if not (declared.is_optional or name in known)]:
            raise ConfigError(f"{server} needs the input {unknown[0]!r}, which infercore cannot give.")
        self.honoured = tuple(
            option
            for option, names in _OPTION_INPUTS.items()
            if set(names) & set(inputs) and (option != "logprobs" or "output_log_probs" in outputs)
        )
        # TensorRT-LLM streams only what is new, and FasterTransformer all that there is so far.
        self._sends_pieces = signature.is_decoupled and "streaming" in inputs
        is_excluded = signature.parameters.get("exclude_input_in_output", "").lower() in ("1", "true")
        self._echoes = not (self._sends_pieces or is_excluded or "exclude_input_in_output" in inputs)

    async def generate(self, request: WholeRequest) -> AsyncGenerator[RowOutput, None]:
        arrays, seen = self._arrays(request), 0
        if not self._signature.is_decoupled:
            yield self._read(await self._server.infer(arrays), request, 0)
            return
        async with aclosing(self._server.stream(arrays)) as results:
            async for result in results:
                output = self._read(result, request, seen)
                seen += len(output.tokens)
                yield output

    def _arrays(self, request: WholeRequest) -> dict[str, Array]:
        settings, inputs = request.settings, self._signature.inputs
        samples = not settings.is_greedy
        options = {
            "temperature": settings.temperature if samples or "runtime_top_k" not in inputs else 1,
            "top_k": min(max(settings.top_k, 0), 2**31 - 1) if samples and settings.top_p else 1,  # 1 is greedy
            "top_p": settings.top_p or 1,  # to these servers, 0 is off
            "min_p": settings.min_p,
            "seed": (settings.seed + settings.choice * _CHOICE_STRIDE) % 2**64,
            "ignore_eos": min(request.end_ids, default=-1),
            "logprobs": request.logprobs,
        }
        always = request.prompt, len(request.prompt), request.max_tokens, self._signature.is_decoupled, True
        values = {
            **{name: value for name, value in _NEUTRAL.items() if name in inputs and not inputs[name].is_optional},
            **{name: options[option] for option, names in _OPTION_INPUTS.items() for name in names},
            **dict(zip(_ALWAYS, always, strict=True)),
        }
        if len(ends := sorted(request.end_ids)) > 1:  # end_id holds only one, and a chat's turn may end with another
            values["stop_words_list"] = ends, range(1, len(ends) + 1)
        return {name: _as_declared(value, inputs[name]) for name, value in values.items() if name in inputs}

    def _read(self, result: dict[str, Array], request: WholeRequest, seen: int) -> RowOutput:
        """Return the tokens after the first `seen` of the answer. Triton does not check outputs, so this does."""
        ids, length = result.get("output_ids"), result.get("sequence_length")
        if ids is None or length is None or length.size != 1 or not 0 <= length.item() <= ids.size:
            raise EngineError(f"{self._server} did not give output_ids with a sequence_length that fits them.")
        tokens = ids.ravel()[: length.item()].tolist()
        if self._echoes and tuple(tokens[: len(request.prompt)]) != request.prompt:
            raise EngineError(f"The output_ids of {self._server} do not begin with the prompt.")
        tokens = tokens if self._sends_pieces else tokens[self._echoes * len(request.prompt) + seen :]
        if not (request.logprobs and tokens):
            return RowOutput(tuple(tokens))
        given = result.get("output_log_probs")
        scores = [] if given is None else given.ravel().tolist()
        scores = scores[-len(tokens) :] if self._sends_pieces else scores[seen : seen + len(tokens)]
        return RowOutput(tuple(tokens), tuple(map(TokenLogprob, tokens, scores)))


def _as_declared(value: Any, declared: Input) -> Array:
    """An integer that is out of the type's range wraps around, as -1 does in an unsigned end_id."""
    array = np.array(value).astype(declared.dtype)
    return array.reshape((1,) * (declared.rank - array.ndim) + array.shape)
