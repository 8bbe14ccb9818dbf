"""Runs a causal model that someone exported to ONNX themselves. Names, types and shapes are read from the file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from infercore import Batch, Capabilities, ConfigError, EngineError, ModelError, ModelInfo, Row, Shard, TunedEngine
from infercore.contract import Array
from infercore_onnx.session import open_session

_DEFAULT_CONTEXT = 2048
_TYPES = {"float": np.float32, "double": np.float64, "bool": np.bool_} | {
    name: np.dtype(name).type for name in ("float16", "int64", "int32", "uint8")
}
_DERIVED = ("attention_mask", "position_ids", "use_cache_branch")


class Export:
    """With `past` inputs, each is `[..., positions, head size]`, and an output gives it back with the new positions."""

    def __init__(self, path: Path, device: str, threads: int) -> None:
        try:
            self._session = open_session(path, device, threads, shares_cores=False, is_fused=False)
        except (ConfigError, EngineError):
            raise
        except Exception as error:
            raise ModelError(f"ONNX Runtime cannot open {path}: {error}") from None
        self._name, self._inputs = path.name, {each.name: each for each in self._session.get_inputs()}
        outputs = [each.name for each in self._session.get_outputs()]
        self.past = [name for name in self._inputs if name.startswith("past")]
        others = [name for name in self._inputs if name not in (*self.past, *_DERIVED)]
        self._ids = "input_ids" if "input_ids" in others else next(iter(others), "")
        if others != [self._ids] or "int" not in self._inputs[self._ids].type:
            raise ModelError(
                f"{path.name} takes {', '.join(self._inputs) or 'nothing'}. infercore can give it token ids, "
                f"{', '.join(_DERIVED)}, and inputs whose names begin with 'past'."
            )
        logits = "logits" if "logits" in outputs else outputs[0]
        self._outputs = [logits, *self._presents([name for name in outputs if name != logits])]
        length = self._inputs[self._ids].shape[-1]
        self.fixed_length: int | None = length if isinstance(length, int) else None
        if self.past and self.fixed_length not in (None, 1):
            raise ModelError(
                f"{path.name} has a cache but a fixed length of {length}. Export it with that axis dynamic."
            )

    def empty_past(self) -> list[Array]:
        shapes = {name: self._inputs[name].shape for name in self.past}
        for name, shape in shapes.items():
            # The batch is the only other axis that may be dynamic.
            if len(shape) < 3 or isinstance(shape[-2], int) or not all(isinstance(shape[i], int) for i in (-1, -3)):
                raise ModelError(
                    f"{name} is {shape}, where [batch, heads, positions, head size] is due, with the third dynamic."
                )
        sizes = (
            [*(size if isinstance(size, int) else 1 for size in shape[:-2]), 0, shape[-1]] for shape in shapes.values()
        )
        return [self._typed(name, np.zeros(size)) for name, size in zip(self.past, sizes, strict=True)]

    def run(self, tokens: list[int], start: int, past: list[Array]) -> tuple[Array, list[Array]]:
        """Return the logits of every new position, or else of the last, and the new past."""
        count = len(tokens)
        tokens = tokens + [0] * ((self.fixed_length or count) - count)  # no position sees a later one
        end = start + len(tokens)
        given = {
            self._ids: tokens,
            "attention_mask": [1] * end,
            "position_ids": range(start, end),
            "use_cache_branch": [start > 0],
        }
        feed = {name: self._typed(name, values) for name, values in given.items() if name in self._inputs}
        logits, *present = self._session.run(self._outputs, feed | dict(zip(self.past, past, strict=True)))
        logits = logits.reshape(-1, logits.shape[-1])
        if len(logits) != len(tokens) and (len(logits) > 1 or len(tokens) > count):
            raise ModelError(f"{self._name} gave {len(logits)} rows of logits for {len(tokens)} positions.")
        return logits[:count], present

    def _presents(self, outputs: list[str]) -> list[str]:
        """By name where they follow the usual ones, and else in order."""
        usual = [name.replace("past_key_values", "present").replace("past", "present") for name in self.past]
        if set(usual) <= set(outputs):
            return usual
        if len(outputs) != len(self.past):
            raise ModelError(
                f"{self._name} has {len(self.past)} past inputs, and {len(outputs)} outputs beside its logits."
            )
        return outputs

    def _typed(self, name: str, values: Any) -> Array:
        declared = self._inputs[name]
        if (dtype := _TYPES.get(declared.type.removeprefix("tensor(").removesuffix(")"))) is None:
            raise ModelError(f"The input {name} of {self._name} is a {declared.type}, which infercore cannot give.")
        array: Array = np.array(values, dtype)
        return array.reshape((1,) * (len(declared.shape) - array.ndim) + array.shape if declared.shape else ())


def describe(path: Path, max_context: int | None) -> ModelInfo:
    """It runs the model once, which shows its vocabulary, and any fault at the start."""
    export = Export(path, "cpu", threads=1)
    try:
        logits, _ = export.run([0] * (export.fixed_length or 2), 0, export.empty_past())
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{path.name} does not run on a sequence of token ids: {error}") from None
    config: dict[str, Any] = {}
    for name in ("config.json", "generation_config.json"):  # as optimum leaves beside an export
        with suppress(OSError, TypeError, ValueError):
            config |= json.loads(path.with_name(name).read_bytes())
    stated = config.get("max_position_embeddings", config.get("n_positions"))
    limits = (None if export.past else export.fixed_length), stated if type(stated) is int else None, max_context
    listed = config.get("eos_token_id")
    return ModelInfo(
        n_layers=1,
        context_length=next(filter(None, limits), _DEFAULT_CONTEXT),
        vocab_size=logits.shape[-1],
        eos_token_ids=frozenset(
            each for each in (listed if isinstance(listed, list) else [listed]) if type(each) is int
        ),
    )


class ExportedEngine(TunedEngine):
    """Rows run one by one. A model with no past inputs computes its whole sequence again for each token."""

    def prepare(self, shard: Shard) -> Capabilities:
        config, path = self.config, Path(self.config.model_id).expanduser()
        if config.quantize not in (None, "none") or config.dtype:
            raise ConfigError(f"{path.name} runs as it was exported. Leave out --quantize and --dtype.")
        self._export = export = Export(path, config.device or "cpu", config.threads)
        self._caches: dict[str, tuple[list[int], list[Array]]] = {}
        per_token = sum(each.itemsize * int(np.prod(each.shape[:-2])) * each.shape[-1] for each in export.empty_past())
        # Weights that are kept outside the graph are in a file such as model.onnx.data or model.onnx_data.
        size = sum(each.stat().st_size for each in path.parent.iterdir() if each.name.startswith(path.name))
        return Capabilities(
            kv_tokens=config.kv_capacity(size, 2 * per_token or 8),  # a step copies the past
            fork=True,
            rewind=True,
            device=config.device or "cpu",
            precision="as exported, " + ("with a cache" if export.past else "recomputed each step"),
        )

    def forward(self, batch: Batch, wanted: Array) -> Array:
        parts = []
        for row, span in batch.spans():
            own = wanted[(span.start <= wanted) & (wanted < span.stop)] - span.stop  # counted from the row's end
            logits = self._run(row, batch.tokens[span].tolist(), is_wanted=len(own) > 0)
            if len(own):
                if -own[0] > len(logits):
                    raise EngineError(
                        "This file gives the logits of its last position only, so it cannot score a prompt."
                    )
                parts.append(logits[own].astype(np.float32))
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)

    def copy_cache(self, source: str, target: str, length: int) -> None:
        tokens, past = self._caches[source]
        self._caches[target] = tokens[:length], [each[..., :length, :].copy() for each in past]

    def move_cache(self, source: str, target: str, length: int) -> None:
        self.copy_cache(source, target, length)
        self.drop_cache(source)

    def drop_cache(self, sequence_id: str) -> None:
        self._caches.pop(sequence_id, None)

    def unload(self) -> None:
        vars(self).pop("_export", None)

    def _run(self, row: Row, new: list[int], *, is_wanted: bool) -> Array:
        export, logits = self._export, [np.empty((0, 0))]
        tokens, past = self._caches.get(row.sequence_id) or ([], export.empty_past())
        tokens, past = tokens[: row.start] + new, [each[..., : row.start, :] for each in past]
        if export.past:
            logits = []
            for start in range(row.start, len(tokens), size := export.fixed_length or row.length):
                part, past = export.run(tokens[start : start + size], start, past)
                logits.append(part)
        elif is_wanted:
            logits = [export.run(tokens, 0, [])[0]]
        self._caches[row.sequence_id] = tokens, past
        return np.concatenate(logits) if len(logits) > 1 else logits[0]
