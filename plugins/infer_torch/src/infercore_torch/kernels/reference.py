"""Every kernel in plain torch.

The plain path runs the norms, `activate`, `rotation`, `softmax`, `route` and `combine`. The Triton kernels leave some
cases to `route` and `rotate_and_store`, which must therefore read nothing on the host. The rest define what the Triton
kernels must compute, and are written to be read rather than to be fast.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from infercore.models import AttentionSpec, MlpSpec
from infercore_torch import delta_rule as rules
from infercore_torch.controls import decode
from infercore_torch.delta_rule import DeltaRule, Terms
from infercore_torch.kernels import PAGE_SIZE, Layout, Runs
from infercore_torch.matmul import RoutedMatmul, Routing, RoutingRule
from infercore_torch.planes import PlanarMatrix
from infercore_torch.weights import HeadNorms, Norm

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


def add_norm(residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    if update is not None:
        residual.add_(update)
    if norm.spec.kind == "layer":
        return torch.layer_norm(residual, norm.gain.shape, norm.gain, norm.bias, norm.spec.epsilon).to(norm.dtype)
    result = torch.rms_norm(residual, norm.gain.shape, norm.gain, norm.spec.epsilon)
    return (result if norm.bias is None else result.add_(norm.bias)).to(norm.dtype)


def gated_norm(x: Tensor, gate: Tensor, norm: Norm) -> Tensor:
    result = torch.rms_norm(x, norm.gain.shape, norm.gain, norm.spec.epsilon).flatten(1)
    return result.mul_(functional.silu(gate.float())).to(norm.dtype)


def activate(x: Tensor, mlp: MlpSpec) -> Tensor:
    if not mlp.gated:
        return _ACTIVATIONS[mlp.activation](x)
    gate, up = x.chunk(2, 1)
    if mlp.activation == "swiglu_oai":
        gate, up = gate.float().clamp(max=7), up.float().clamp(-7, 7)
        return (1.702 * gate).sigmoid_().mul_(gate).mul_(up.add_(1)).to(x.dtype)
    return _ACTIVATIONS[mlp.activation](gate).mul_(up)


def norm_heads(qkv: Tensor, norms: HeadNorms | None) -> None:
    if norms is not None:
        heads = qkv.view(len(qkv), -1, norms.gains.shape[1])[:, : len(norms.gains)]
        heads.copy_(torch.rms_norm(heads.float(), norms.gains.shape[1:], None, norms.epsilon).mul_(norms.gains))


def rotation(heads: Tensor, rotary: Tensor, positions: Tensor) -> Callable[[], Tensor]:
    """Return a function that applies RoPE to whatever `heads` `[T, count, head_dim]` then holds, in place."""
    cos, sin = rotary.index_select(0, positions)[:, None].chunk(2, 2)
    signed_sin = torch.cat((-sin, sin), 2)
    halves = heads[..., : 2 * cos.shape[-1]].unflatten(2, (2, -1))
    return lambda: halves.copy_((halves.flip(2) * signed_sin).addcmul_(halves.float(), cos))


def rotate_and_store(
    qkv: Tensor, cache: Tensor, layout: Layout, rotary: Tensor | None, norms: HeadNorms | None, spec: AttentionSpec
) -> None:
    norm_heads(qkv, norms)
    _, positions, slots = layout.places.unbind(1)
    heads = qkv.view(len(qkv), -1, spec.head_dim)
    if rotary is not None:
        rotation(heads[:, : spec.heads + spec.kv_heads], rotary, positions)()
    if spec.kv_source is None:
        pages = layout.table[slots, positions // PAGE_SIZE]
        cache[pages, :, :, positions % PAGE_SIZE] = heads[:, spec.heads :].unflatten(1, (-1, spec.kv_heads))


def tile_sizes(spec: AttentionSpec, cache: Tensor) -> tuple[int, int]:
    return 4, 32


def attend(qkv: Tensor, cache: Tensor, layout: Layout, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    _, positions, slots = layout.places.unbind(1)
    queries = qkv[:, : spec.query_size].view(len(qkv), spec.kv_heads, -1, spec.head_dim).float()
    gathered = cache[layout.table[slots]].permute(2, 0, 3, 1, 4, 5).flatten(3, 4)  # [parts, T, kv_heads, context, D]
    behind = positions[:, None] - torch.arange(gathered.shape[3], device=qkv.device)
    is_hidden = (behind < 0) | (behind >= (spec.window or gathered.shape[3]))
    seen = gathered.float().masked_fill(is_hidden[:, None, :, None], 0)  # what was never written may be NaN
    keys, values = seen[0], seen[-1, ..., -(spec.output_size // spec.heads) :]
    scores = (queries @ keys.mT * spec.scale).masked_fill(is_hidden[:, None, None], -torch.inf)
    mixed: Tensor = softmax(scores, None if sinks is None else sinks.view(spec.kv_heads, -1, 1)) @ values
    return mixed.flatten(1).to(qkv.dtype)


def softmax(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Each row has its sink as one more score, whose share is left out."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat((scores, sinks.expand(*scores.shape[:-1], 1)), -1).softmax(-1)[..., :-1]


def convolve(qkv: Tensor, history: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
    result = torch.empty_like(qkv)
    (tokens, _, sources, targets), longer = _by_length(runs)
    own = history[sources]
    result[tokens] = rules.convolve(qkv[tokens, None], own, rule.conv)[:, 0].to(qkv.dtype)
    history[targets] = own
    for first, length, source, target in longer:
        span, history[target] = slice(first, first + length), history[source]
        result[span] = rules.convolve(qkv[None, span], history[target, None], rule.conv)[0]
    return result


def delta_rule(convolved: Tensor, rates: Tensor, matrices: Tensor, runs: Runs, rule: DeltaRule) -> Tensor:
    terms = Terms.of(convolved, rates, rule)
    result = terms.values.new_empty(terms.values.shape)
    (tokens, _, sources, targets), longer = _by_length(runs)
    own = matrices[sources]
    result[tokens] = rules.step(terms.part(tokens), own)
    matrices[targets] = own
    for first, length, source, target in longer:
        span, matrices[target] = slice(first, first + length), matrices[source]
        result[span] = rules.scan(terms.part(span), matrices[target])
    return result


def matmul(matrix: PlanarMatrix, bias: Tensor | None, mlp: MlpSpec | None) -> RoutedMatmul:
    def multiply(x: Tensor, routing: Routing | None = None) -> Tensor:
        result = x.float() @ matrix.look_up(torch.arange(len(matrix), device=x.device)).to(x.dtype).float().T
        result = result if bias is None else result + bias
        if routing is not None:
            chosen = routing.chosen.view(len(x), -1, 1).long()
            result = result.view(len(x), matrix.experts, -1).take_along_dim(chosen, 1).flatten(0, 1)
        return (result if mlp is None else activate(result, mlp)).to(x.dtype)

    return multiply


def route(logits: Tensor, rule: RoutingRule) -> Routing:
    spec = rule.spec
    # The floor is so that the chosen never add up to 0.
    scores = logits.softmax(1) if spec.scoring == "softmax" else logits.sigmoid().clamp_(min=1e-30)
    ranked = scores if rule.choice_bias is None else scores + rule.choice_bias
    if spec.chosen_groups < spec.groups:
        groups = ranked.unflatten(1, (spec.groups, -1))
        worst = groups.topk(2).values.sum(2).topk(spec.groups - spec.chosen_groups, largest=False).indices
        ranked = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    shares, chosen = ranked.topk(spec.chosen)
    if ranked is not scores:
        shares = scores.gather(1, chosen)
    if spec.renormalise:
        shares = shares / shares.sum(1, keepdim=True)
    if rule.scales is not None:
        shares = shares * rule.scales[chosen]
    return Routing(shares if spec.scale == 1 else shares * spec.scale, chosen.int())


def combine(results: Tensor, routing: Routing) -> Tensor:
    return (results.view(*routing.shares.shape, -1) * routing.shares[..., None]).sum(1)


def sample(logits: Tensor, controls: Tensor, count: int) -> Tensor:
    result = np.zeros((count, 2), np.int32)
    for index, row, sampler in decode(controls.cpu().numpy(), count):
        own = logits[row, : sampler.settings.vocab_size].float().cpu().numpy()
        best = own.max()
        if np.isfinite(best) and sampler.steering is not None:
            best = sampler.steering.apply(own, 0).max()
        result[index] = sampler.sample(own).item() if np.isfinite(best) else 0, best.view(np.int32)
    return torch.from_numpy(result).to(logits.device)


def _by_length(runs: Runs) -> tuple[tuple[Tensor, ...], list[list[int]]]:
    """Return the columns of the runs of one position, and the longer runs."""
    every = torch.cat((runs.steps, runs.prompts))
    return every[every[:, 1] == 1].unbind(1), every[every[:, 1] > 1].tolist()
