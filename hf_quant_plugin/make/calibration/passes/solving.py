"""Quantizing the layers that share an input with their modifier's algorithm, each rank taking some of the rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from hf_quant_plugin.formats.storage import CHANNEL_SCALE, QuantizedWeight, decode, encode, join_rows, joining_multiple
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


def _strips(layers: Sequence[Layer]) -> list[list[slice]]:
    """The rows that are quantized at a time, with a slice for each layer. Only a tall, lone weight has several strips.

    An algorithm makes several float copies of its rows, for which a whole embedding or head is too large.
    """
    first = layers[0]
    if len(layers) > 1 or not _has_independent_rows(first) or first.shape[0] <= first.rows_at_once:
        return [[slice(None)] * len(layers)]
    return [[slice(start, start + first.rows_at_once)] for start in range(0, first.shape[0], first.rows_at_once)]


def solve(session: Session, layers: Sequence[Layer], statistics: InputStatistics) -> list[ResumeEntry]:
    """Quantize layers that share an input, and return each one's resume entry: its stored tensors, error and fallbacks.

    Layers whose algorithm needs inputs and that got none are rounded to nearest.
    """
    tops = dict(zip(layers, accumulate((layer.shape[0] for layer in layers), initial=0), strict=False))
    entries: dict[Layer, ResumeEntry] = {}
    for scheme in dict.fromkeys(layer.scheme for layer in layers):
        alike = [layer for layer in layers if layer.scheme == scheme]
        entries.update(
            zip(alike, _solve_alike(session, alike, statistics, [tops[layer] for layer in alike]), strict=True)
        )
    return [entries[layer] for layer in layers]


def _solve_alike(
    session: Session, layers: Sequence[Layer], statistics: InputStatistics, tops: Sequence[int]
) -> list[ResumeEntry]:
    """The resume entries of layers with one scheme. `tops` are their first rows in the stack that has the drift."""
    rules = [session.rule(layer) for layer in layers]
    idle = layers[0].needs_inputs and not statistics.count
    hessian = statistics.hessian if len(statistics.hessian) else None
    results = [_PackedStrips(layer, hessian) for layer in layers]
    for strip in _strips(layers):
        weights = [session.matrix(layer.name, rows) for layer, rows in zip(layers, strip, strict=True)]
        first_rows = [top + (rows.start or 0) for top, rows in zip(tops, strip, strict=True)]
        quantized = _quantize_on_ranks(
            session.ranks, layers[0], Layers(weights, rules, statistics, first_rows=first_rows)
        )
        for result, weight, part in zip(results, weights, quantized, strict=True):
            result.add(weight, part)
    entries = []
    reasons = {_SINGULAR: statistics.singular, _DROPPED: statistics.dropped, OVERFLOW: statistics.overflows_float16}
    for layer, result in zip(layers, results, strict=True):
        tensors = result.tensors()
        inputs = layer.scheme.input_activations
        if layer.scheme.has_channel_scale:
            tensors[CHANNEL_SCALE] = session.input_scales.get(layer, torch.ones(layer.shape[1]))
        if inputs is not None and statistics.input_range is not None:
            tensors |= static_scales(inputs, statistics.input_range, layer.dtype, "input")
        reasons |= {_ZERO_GROUP: result.has_zero_group, ROUNDED: idle}
        info = {
            "error": _root_of_ratio(result.energies),
            "measured_on": "weight" if hessian is None else "output",
            "fallbacks": [reason for reason, applies in reasons.items() if applies],
            "span": statistics.input_range,
        }
        entries.append(ResumeEntry(tensors, info))
    return entries


def _quantize_on_ranks(ranks: Ranks, first: Layer, layers: Layers) -> list[QuantizedWeight]:
    """The quantized weights of `layers`, of which each rank computes some rows. `first` is the first one's plan."""
    scheme, step = first.scheme, joining_multiple(first.scheme)
    counts = [-(-len(weight) // step) for weight in layers.weights]
    if ranks.size == 1 or not _has_independent_rows(first) or min(counts) < ranks.size:
        return _quantize(first, layers)
    own = [slice(*(count * rank // ranks.size * step for rank in (ranks.rank, ranks.rank + 1))) for count in counts]
    weights = [weight[rows] for weight, rows in zip(layers.weights, own, strict=True)]
    first_rows = [top + rows.start for top, rows in zip(layers.first_rows, own, strict=True)]
    results = _quantize(first, replace(layers, weights=weights, first_rows=first_rows))
    shares = ranks.gather([encode(scheme, part, rule.dtype) for part, rule in zip(results, layers.rules, strict=True)])
    return [decode(scheme, join_rows(parts), first.shape[1]) for parts in zip(*shares, strict=True)]


def _quantize(first: Layer, layers: Layers) -> list[QuantizedWeight]:
    """The weights of `layers` as the modifier of the plan's layer `first` quantizes them."""
    if not first.linears:
        return list(map(first.modifier.quantize_table, layers.weights, layers.rules))
    if first.needs_inputs and not layers.statistics.count:
        return list(map(round_to_nearest, layers.weights, layers.rules))
    return first.modifier.quantize(layers)


class _PackedStrips:
    """The stored tensors and the error of one layer, put together from strips of its rows as they are quantized."""

    def __init__(self, layer: Layer, hessian: Tensor | None) -> None:
        self._layer = layer
        self._hessian = hessian
        self._strips: list[dict[str, Tensor]] = []
        #: The sums of `_error_energies` over the strips.
        self.energies = torch.zeros(2)
        self.has_zero_group = False

    def add(self, weight: Tensor, result: QuantizedWeight) -> None:
        """Pack the next rows, given their dense `weight` and its quantized `result`."""
        self._strips.append(encode(self._layer.scheme, result, self._layer.dtype))
        self.energies += _error_energies(weight, result, self._hessian).cpu()
        self.has_zero_group |= not tiles(weight, result.args).any(-1).all()

    def tensors(self) -> dict[str, Tensor]:
        """The stored tensors of the whole weight."""
        return join_rows(self._strips)


def _error_energies(weight: Tensor, result: QuantizedWeight, hessian: Tensor | None) -> Tensor:
    """The squared norms of a layer's error and of its value: of the output given a Hessian, else of the weight."""
    change = result.dequantize().sub_(weight)
    if hessian is None or not hessian.diagonal().any():
        return torch.stack([change.norm(), weight.norm()]).square()
    rows = slice(None, None, max(len(weight) // _ERROR_ROWS, 1))
    return torch.stack([output_energy(change[rows], hessian), output_energy(weight[rows], hessian)])


def _root_of_ratio(energies: Tensor) -> float:
    return (energies[0] / energies[1].clamp(min=1e-30)).clamp(min=0).sqrt().nan_to_num(0.0).item()


def relative_error(weight: Tensor, result: QuantizedWeight) -> float:
    """The L2 error of a quantized weight, relative to the dense one."""
    return _root_of_ratio(_error_energies(weight, result, None))
