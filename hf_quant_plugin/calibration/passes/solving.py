"""Rounding the layers that share an input with their modifier's algorithm, each rank taking some of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hf_quant_plugin.algorithms.gptq import HessianFactor, gptq, output_energy
from hf_quant_plugin.algorithms.observers import GridRule, round_to_nearest, tiles
from hf_quant_plugin.algorithms.realign import realign, shrinking_ridge
from hf_quant_plugin.calibration.engine.resume import Entry
from hf_quant_plugin.calibration.engine.session import Session
from hf_quant_plugin.calibration.passes.moments import static_scales
from hf_quant_plugin.calibration.passes.statistics import InputStatistics
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, QuantizedWeight, encode
from hf_quant_plugin.recipes.modifiers import Gptq, Nearest, Realign
from hf_quant_plugin.recipes.plan import Layer
from hf_quant_plugin.utils.ranks import Ranks

OVERFLOW = "Activations overflow float16; calibration used float32, but run the model in bfloat16 or float32"
_DROPPED = "Tokens with NaN or overflowing activations were left out"
_SINGULAR = "The Hessian is singular (too few tokens, or dead or duplicate channels), and damping stands in"
_ZERO_GROUP = "All-zero groups got a placeholder scale"
#: The error of a layer's output is measured on about this many of its rows.
_ERROR_ROWS = 64

#: Quantizes the given rows of each weight.
Solver = Callable[[list[slice]], list[QuantizedWeight]]


def solve(session: Session, layers: Sequence[Layer], statistics: InputStatistics | None) -> list[Entry]:
    """Without evidence, layers are rounded to nearest."""
    weights, rules = [session.matrix(layer.name) for layer in layers], [session.rule(layer) for layer in layers]
    solver, reasons = _solver(layers[0], weights, rules, statistics)
    if statistics is not None:
        reasons += [_DROPPED] * bool(statistics.moments.dropped) + [OVERFLOW] * (statistics.peak > 65504)
    entries = []
    for layer, weight, result in zip(layers, weights, _share_out(session.ranks, solver, weights, rules), strict=True):
        tensors, inputs = encode(layer.scheme, result, layer.dtype), layer.scheme.input_activations
        if layer.scheme.has_channel_scale:
            tensors[CHANNEL_SCALE] = session.input_scales.get(layer, torch.ones(layer.shape[1]))
        if inputs is not None and statistics is not None and statistics.span is not None:
            tensors |= static_scales(inputs, statistics.span, layer.dtype, "input")
        hessian = statistics.moments.hessian if statistics is not None and len(statistics.moments.hessian) else None
        has_zero_group = not tiles(weight, result.args).any(-1).all()
        info = {
            "error": _error(weight, result, hessian),
            "measured_on": "weight" if hessian is None else "output",
            "fallbacks": reasons + [_ZERO_GROUP] * has_zero_group,
            "span": statistics and statistics.span,
        }
        entries.append(Entry(tensors, info))
    return entries


def _solver(
    first: Layer, weights: list[Tensor], rules: list[GridRule], statistics: InputStatistics | None
) -> tuple[Solver, list[str]]:
    modifier = first.modifier

    def cut(tensors: Sequence[Tensor], rows: list[slice]) -> list[Tensor]:
        return [tensor[part] for tensor, part in zip(tensors, rows, strict=True)]

    if isinstance(modifier, Nearest) or statistics is None or not statistics.moments.count:
        power = statistics.moments.power if statistics is not None and statistics.moments.count else None
        return lambda rows: [round_to_nearest(w, r, power) for w, r in zip(cut(weights, rows), rules, strict=True)], []
    assert isinstance(modifier, Gptq | Realign)
    moments, drifts, by_activation = statistics.moments, statistics.drifts, first.scheme.weights.actorder is not None
    if isinstance(modifier, Realign) and modifier.shrink_hessian:
        damping, ridge = 0.0, shrinking_ridge(moments.power, moments.count)
    else:
        damping, ridge = getattr(modifier, "dampening_frac", 0.01), torch.zeros_like(moments.power)
    hessian_factor = HessianFactor.factor(moments.hessian, damping, by_activation, ridge)
    singular = hessian_factor.damping > damping or moments.count < first.shape[1] or not moments.power.all()

    def solver(rows: list[slice]) -> list[QuantizedWeight]:
        if isinstance(modifier, Gptq):
            return gptq(cut(weights, rows), rules, hessian_factor, moments.power, modifier.block_size)
        own_drifts = None if drifts is None else drifts(rows)
        return realign(cut(weights, rows), rules, hessian_factor, own_drifts, modifier.search_scales, modifier.sweeps)

    return solver, [_SINGULAR] * singular


def _share_out(ranks: Ranks, solver: Solver, weights: list[Tensor], rules: list[GridRule]) -> list[QuantizedWeight]:
    """Rows are independent unless they share a scale."""
    coupled = rules[0].args.strategy in ("tensor", "block") or rules[0].double_quant
    if ranks.size == 1 or coupled or min(map(len, weights)) < ranks.size:
        return solver([slice(None)] * len(weights))
    own = solver([slice(len(w) * ranks.rank // ranks.size, len(w) * (ranks.rank + 1) // ranks.size) for w in weights])
    # Every grid's codes fit bfloat16 exactly, which halves the traffic.
    shares = ranks.gather([replace(result, codes=result.codes.bfloat16()) for result in own])
    return [
        replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]).float(),
            scale=torch.cat([part.scale for part in parts]),
            zero_point=None if parts[0].zero_point is None else torch.cat([part.zero_point for part in parts]),
        )
        for parts in zip(*shares, strict=True)
    ]


def _error(weight: Tensor, result: QuantizedWeight, hessian: Tensor | None) -> float:
    change = result.dequantize().sub_(weight)
    if hessian is None or not hessian.diagonal().any():
        return (change.norm() / weight.norm().clamp(min=1e-30)).item()
    rows = slice(None, None, max(len(weight) // _ERROR_ROWS, 1))
    energy = output_energy(change[rows], hessian) / output_energy(weight[rows], hessian).clamp(min=1e-30)
    return energy.clamp(min=0).sqrt().nan_to_num(0.0).item()
