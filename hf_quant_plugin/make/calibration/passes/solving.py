"""Quantizing the layers that share an input with their modifier's algorithm, each rank taking some of the rows."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.formats.storage import CHANNEL_SCALE, QuantizedWeight, encode
from hf_quant_plugin.make.algorithms.modifier import Layers
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest, tiles
from hf_quant_plugin.make.algorithms.statistics import InputStatistics, output_energy
from hf_quant_plugin.make.calibration.engine.resume import ResumeEntry
from hf_quant_plugin.make.calibration.engine.session import Session
from hf_quant_plugin.make.calibration.passes.ranges import static_scales
from hf_quant_plugin.make.recipes.plan import Layer
from hf_quant_plugin.utils.ranks import Ranks

OVERFLOW = "Activations overflow float16; calibration used float32, but run the model in bfloat16 or float32"
_DROPPED = "Tokens with NaN or overflowing activations were left out"
_SINGULAR = "The Hessian is singular (too few tokens, or dead or duplicate channels), and damping stands in"
_ZERO_GROUP = "All-zero groups got a placeholder scale"
ROUNDED = "Rounded to nearest, since no calibration token reached them"
#: The error of a layer's output is measured on about this many of its rows.
_ERROR_ROWS = 64


def _has_independent_rows(layer: Layer) -> bool:
    """Whether a layer's rows can be quantized apart from each other, which they can unless they share a scale."""
    rule = layer.modifier.adjust_rule(GridRule(layer.scheme.weights, layer.dtype))
    return rule.args.strategy not in ("tensor", "block") and not rule.double_quant


def _is_tall(layers: Sequence[Layer]) -> bool:
    """Whether `layers` is one weight with so many rows that it is quantized in slices, as an embedding or a head is."""
    return len(layers) == 1 and _has_independent_rows(layers[0]) and layers[0].shape[0] > layers[0].rows_at_once


def own_rows(session: Session, layers: Sequence[Layer]) -> list[slice]:
    """The rows of each weight that this rank quantizes."""
    ranks = session.ranks
    counts = [layer.shape[0] for layer in layers]
    if ranks.size == 1 or not _has_independent_rows(layers[0]) or min(counts) < ranks.size:
        return [slice(None)] * len(layers)
    return [slice(count * ranks.rank // ranks.size, count * (ranks.rank + 1) // ranks.size) for count in counts]


def solve(session: Session, layers: Sequence[Layer], statistics: InputStatistics) -> list[ResumeEntry]:
    """Quantize layers that share an input, and return each one's resume entry: its stored tensors, error and fallbacks.

    Layers whose algorithm needs inputs and that got none are rounded to nearest.
    """
    weights = [session.matrix(layer.name) for layer in layers]
    rules = [session.rule(layer) for layer in layers]
    rows = own_rows(session, layers)
    idle = layers[0].needs_inputs and not statistics.count
    own = Layers([weight[part] for weight, part in zip(weights, rows, strict=True)], rules, statistics)
    modifier = layers[0].modifier
    is_table = not layers[0].linears

    def quantize(part: Layers) -> list[QuantizedWeight]:
        if is_table:
            return list(map(modifier.quantize_table, part.weights, rules))
        if idle:
            return list(map(round_to_nearest, part.weights, rules))
        return modifier.quantize(part)

    results = _in_slices(quantize, own, layers[0].rows_at_once) if _is_tall(layers) else quantize(own)
    if rows[0] != slice(None):
        results = _gather_rows(session.ranks, results)
    hessian = statistics.hessian if len(statistics.hessian) else None
    entries = []
    reasons = {_SINGULAR: statistics.singular, _DROPPED: statistics.dropped, OVERFLOW: statistics.overflows_float16}
    for layer, weight, result in zip(layers, weights, results, strict=True):
        tensors = encode(layer.scheme, result, layer.dtype)
        inputs = layer.scheme.input_activations
        if layer.scheme.has_channel_scale:
            tensors[CHANNEL_SCALE] = session.input_scales.get(layer, torch.ones(layer.shape[1]))
        if inputs is not None and statistics.input_range is not None:
            tensors |= static_scales(inputs, statistics.input_range, layer.dtype, "input")
        reasons |= {_ZERO_GROUP: not tiles(weight, result.args).any(-1).all(), ROUNDED: idle}
        info = {
            "error": relative_error(weight, result, hessian),
            "measured_on": "weight" if hessian is None else "output",
            "fallbacks": [reason for reason, applies in reasons.items() if applies],
            "span": statistics.input_range,
        }
        entries.append(ResumeEntry(tensors, info))
    return entries


def _in_slices(quantize: Callable[[Layers], list[QuantizedWeight]], layer: Layers, rows: int) -> list[QuantizedWeight]:
    """The result of `quantize` for one tall weight, computed on `rows` rows at a time.

    An algorithm makes several copies of a weight, for which an embedding or a head is too large.
    """
    statistics = copy.copy(layer.statistics)
    parts: list[QuantizedWeight] = []
    for start in range(0, len(layer.weights[0]), rows):
        own = slice(start, start + rows)
        if layer.statistics.drifts is not None:
            statistics.drifts = [drift[:, own] for drift in layer.statistics.drifts]
        parts += map(_compact, quantize(Layers([layer.weights[0][own]], layer.rules, statistics)))
    layer.statistics.singular = statistics.singular
    return [_stack_rows(parts)]


def _gather_rows(ranks: Ranks, own: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """The whole quantized weights, put together from the rows that each rank has quantized."""
    return [_stack_rows(parts) for parts in zip(*ranks.gather(list(map(_compact, own))), strict=True)]


def _compact(result: QuantizedWeight) -> QuantizedWeight:
    """A quantized weight with its codes in bfloat16, which holds every grid's codes exactly in half the memory."""
    return replace(result, codes=result.codes.bfloat16())


def _stack_rows(parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """One quantized weight, with float32 codes, from consecutive slices of its rows."""
    per_row = ("codes", "scale", "zero_point", "block_scale", "block_offset")
    names = [name for name in per_row if getattr(parts[0], name) is not None]
    stacked: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]).float() for name in names}
    return replace(parts[0], **stacked)


def relative_error(weight: Tensor, result: QuantizedWeight, hessian: Tensor | None) -> float:
    """The relative L2 error of a quantized layer: of its output if the inputs' Hessian is given, else of its weight."""
    change = result.dequantize().sub_(weight)
    if hessian is None or not hessian.diagonal().any():
        return (change.norm() / weight.norm().clamp(min=1e-30)).item()
    rows = slice(None, None, max(len(weight) // _ERROR_ROWS, 1))
    energy = output_energy(change[rows], hessian) / output_energy(weight[rows], hessian).clamp(min=1e-30)
    return energy.clamp(min=0).sqrt().nan_to_num(0.0).item()
