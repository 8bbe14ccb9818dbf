"""What `config.json` says of how a checkpoint's safetensors are quantised."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import regex

from infercore.contract import ModelError
from infercore.models.blocks import BlockFormat
from infercore.models.config import Config
from infercore.models.ggml import BLOCK, MXFP4, integer_format

_ALTERNATIVE = "Use the original model, which has safetensors in floats, with --quantize int8 or int4."
_ALL_BUT_EXPERTS = r"re:^(?!.*\.experts\.)"
_MATCH_TIMEOUT_S = 0.1


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """The tensors' own names and shapes say the rest, such as which matrices are quantised, and to how many bits.

    Attributes:
        method: Its `quant_method`, or `mlx`. It is empty for floats.
        formats: The block formats that its matrices are repacked into, the usual one first.
        packed_bits: The bits of most of the matrices in MLX's affine format.
        spans: The rows and columns that share a scale, where the last such block may be smaller.
        is_symmetric: Whether stored zero points are all in the middle of the codes' range.
        is_reordered: Whether GPTQ's groups are scattered over the columns.
        has_lowered_zeros: Whether each zero point is stored less one, as in GPTQ's first format.
        skipped: The modules that it says are in no block format, each by some consecutive parts of its name.
        skipped_patterns: The same, as regular expressions.
    """

    method: str = ""
    formats: tuple[BlockFormat, ...] = ()
    packed_bits: int | None = None
    spans: tuple[int, int] = (0, 0)
    is_symmetric: bool = False
    is_reordered: bool = False
    has_lowered_zeros: bool = False
    skipped: frozenset[str] = frozenset()
    skipped_patterns: tuple[str, ...] = ()

    def skipping(self, listed: object) -> "Scheme":
        """Take a config's list of names, in which some may have a `*`, or be regular expressions after `re:`."""
        names = [str(each) for each in listed] if isinstance(listed, list) else []
        own = (each[3:] for each in names if each.startswith("re:"))
        globs = (regex.escape(each).replace(r"\*", ".*") for each in names if "*" in each and each[:3] != "re:")
        return replace(self, skipped=frozenset(each.strip(".") for each in names), skipped_patterns=(*own, *globs))

    def likely_format(self, module: str) -> BlockFormat | None:
        """Estimate it for one of a layer's large matrices, on a machine that does not have the tensor's header."""
        spellings = module, module.replace("model.", "model.language_model.", 1), f"language_model.{module}"
        for parts in (each.split(".") for each in spellings) if self.skipped else ():
            if any(".".join(parts[i:j]) in self.skipped for i, j in combinations(range(len(parts) + 1), 2)):
                return None
        for pattern in self.skipped_patterns:
            with suppress(regex.error, TimeoutError):
                if regex.search(pattern, "\n".join(spellings), regex.MULTILINE, timeout=_MATCH_TIMEOUT_S):
                    return None
        return self.formats[0]


def read_scheme(model: str, config: Config) -> Scheme:
    """Refuse any way of quantising that would be misread."""
    for holder in filter(None, (config, config.section("text_config"))):
        if holder.section("quantization"):
            return _mlx(holder.get("quantization"))
        if section := holder.section("quantization_config"):
            if (method := str(section.get("quant_method", "another method"))[:40].lower()) not in _READERS:
                raise ModelError(
                    f"{model} is quantised by {method.upper()} (quantization_config), "
                    f"and infercore reads {', '.join(_READERS)} and MLX's format. {_ALTERNATIVE}"
                )
            return _READERS[method](section)
    return Scheme()


def _mlx(values: Mapping[str, Any]) -> Scheme:
    """Beside the usual settings, it has those of each module that differs, by name."""
    own = {name: Config(each) for name, each in values.items() if isinstance(each, dict)}
    modes = {name: _one_of(each, "mode", "affine", "mxfp4") for name, each in {"": Config(values), **own}.items()}
    affine = [name for name in own if modes[name] == "affine"]
    usual = [Config(values)] if modes[""] == "affine" else [own[name] for name in affine]
    bits = Counter(each.count("bits") for each in usual).most_common(1)
    return Scheme(
        method="mlx",
        formats=(MXFP4,) * ("mxfp4" in modes.values()),
        packed_bits=bits[0][0] if bits else None,
    ).skipping([_ALL_BUT_EXPERTS] if modes[""] == "affine" else affine)


def _mxfp4(section: Config) -> Scheme:
    return Scheme(method="mxfp4", formats=(MXFP4,)).skipping([_ALL_BUT_EXPERTS])


def _fp8(section: Config) -> Scheme:
    return Scheme(method="fp8", spans=_block(section, "weight_block_size"))


def _awq(section: Config) -> Scheme:
    for name in ("version", "format", "checkpoint_format"):
        _one_of(section, name, "gemm")
    _one_of(section, "zero_point", True)
    formats = _formats([(_one_of(section, "bits", 4), False, group := _group(section))])
    return Scheme(method="awq", formats=formats, spans=(1, group)).skipping(section.get("modules_to_not_convert"))


def _gptq(section: Config) -> Scheme:
    """`dynamic` has the settings of the modules that match a pattern, and leaves out those of one that has `-:`."""
    versions = {_one_of(section, name, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")}
    for name, only in {"is_marlin_format": False, "pack_dtype": "int32", "rotation": None, "adapter": None}.items():
        _one_of(section, name, only)
    dynamic = section.get("dynamic") if section.section("dynamic") else {}
    kinds = [section, *(section.with_values(**each) for each in dynamic.values() if isinstance(each, dict))]
    is_symmetric = all(each.flag("sym", True) for each in kinds)
    is_reordered = any(
        each.flag("desc_act", False) and _group(each) and not each.flag("static_groups", False) for each in kinds
    )
    formats = _formats([(_one_of(each, "bits", 4, 8), is_symmetric, _group(each)) for each in kinds])
    return Scheme(
        method="gptq",
        formats=() if is_reordered else formats,
        spans=(1, _group(section)),
        is_symmetric=is_symmetric,
        is_reordered=is_reordered,
        has_lowered_zeros="gptq_v2" not in versions,
        skipped_patterns=tuple(pattern[2:] for pattern in dynamic if pattern.startswith("-:")),
    )


def _compressed_tensors(section: Config) -> Scheme:
    if section.section("transform_config"):
        raise _unread("transform_config", "a rotation")
    _one_of(section.section("sparsity_config") or Config({}), "format", "dense")
    groups = section.section("config_groups")
    integers, spans = [], (0, 0)
    for group in filter(None, map(groups.section, section.get("config_groups"))) if groups else ():
        if (weights := group.section("weights")) is None:
            continue
        stored_as = Config({"format": group.get("format", section.get("format", "dense"))})
        if _one_of(stored_as, "format", "pack-quantized", "float-quantized", "naive-quantized") != "pack-quantized":
            _one_of(weights, "type", "float")
            _one_of(weights, "num_bits", 8)
            spans = _block(weights, "block_structure")
            continue
        _one_of(weights, "type", "int")
        _one_of(weights, "strategy", "group", "channel")
        bits, spans = _one_of(weights, "num_bits", 4, 8), (1, _group(weights))
        if weights.get("actorder") not in (True, "group", "dynamic"):
            integers.append((bits, weights.flag("symmetric", True), spans[1]))
    return Scheme(method="compressed-tensors", formats=_formats(integers), spans=spans).skipping(section.get("ignore"))


_READERS: dict[str, Callable[[Config], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def _one_of(section: Config, name: str, *read: Any) -> Any:
    """The first is the default."""
    value = section.get(name, read[0])
    if (value := value.lower() if isinstance(value, str) else value) not in read:
        raise _unread(name, repr(value)[:40])
    return value


def _unread(name: str, value: str) -> ModelError:
    return ModelError(f"config.json quantises with {name} {value}, which infercore does not read. {_ALTERNATIVE}")


def _group(section: Config) -> int:
    """Return 0 for whole rows."""
    return max(section.count("group_size", -1, least=-1), 0)


def _block(section: Config, name: str) -> tuple[int, int]:
    match section.get(name, (0, 0)):
        case [int(rows), int(columns)] if min(rows, columns) >= 0:
            return rows, columns
        case other:
            raise _unread(name, repr(other)[:40])


def _formats(kinds: Iterable[tuple[int, bool, int]]) -> tuple[BlockFormat, ...]:
    formats = (integer_format(bits, is_symmetric) for bits, is_symmetric, group in kinds if group % BLOCK == 0)
    return tuple(dict.fromkeys(filter(None, formats)))
