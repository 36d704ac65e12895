"""GPTQ (Frantar et al., arXiv 2210.17323): quantize one column at a time, and let the rest absorb the error.

This is the equivalent LDL form of Chee et al. (arXiv 2307.13304), which needs one Cholesky factor and no
inverse. With `H = L Lᵀ` and `e = w - ŵ`, the loss `|Lᵀ e|²` has the terms `Σ_{j ≥ k} L[j, k] e[j]`. So columns
are visited from last to first, and column k quantizes `w[k] + Σ_{j > k} L[j, k] / L[k, k] · e[j]`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.column_loop import MAX_BLOCK_COLUMNS, quantize_columns
from hf_quant_plugin.make.algorithms.modifier import Cost, Layers, Needs, Quantizer
from hf_quant_plugin.make.algorithms.observers import Grid, observe


class Gptq(Quantizer):
    name = "GPTQModifier"
    takes_actorder = True
    block_size: PositiveInt = 128
    dampening_frac: float = Field(0.01, ge=0, le=1e6)

    @property
    def needs(self) -> Needs:
        return Needs(statistics={"hessian"})

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        weights, rules, importance = layers.weights, layers.rules, layers.statistics.power
        factor = layers.statistics.factor(self.dampening_frac, rules[0].args.actorder is not None)
        columns = StackedColumns(
            layers, factor.order, lambda i, at: observe(weights[i][:, at], rules[i], importance[at])
        )
        return columns.unstack(column_loop(columns, factor.lower, self.block_size))

    @staticmethod
    def cost(rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        flops = (1.1 * tokens * columns**2 + columns**3 / 3) / len(fused_rows) + rows * columns**2
        return Cost(4 * columns * (3 * columns + 6 * sum(fused_rows)), flops, 0, (200 + columns / 8) / len(fused_rows))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "actorder": None}  # each group has its own


class StackedColumns:
    """Weights that share an input, stacked and transposed so that a column is contiguous, with their scales.

    `target` is `[K, N]` in `order`, and `group` has the group of each of its columns. `scale` and `zero_point` are
    `[groups, N]`. `grid_of(index, columns)` gives them for `layers.weights[index][:, columns]`.
    """

    def __init__(self, layers: Layers, order: Tensor, grid_of: Callable[[int, Tensor], Grid]) -> None:
        self.args, self.order, self.rules = layers.rules[0].args, order, layers.rules
        self.sizes = [len(weight) for weight in layers.weights]
        position = torch.arange(len(order), device=order.device)
        # With actorder "group", neighbours in the order of quantization share a scale.
        regrouped = self.args.actorder == "group"
        scales, zero_points = [], []
        for index, size in enumerate(self.sizes):
            scale, zero_point = grid_of(index, order.flip(0) if regrouped else position)
            height, width = self.args.tile(size, len(order))
            scales.append(scale.repeat_interleave(height, 0)[:size].T)
            if zero_point is not None:
                zero_points.append(zero_point.repeat_interleave(height, 0)[:size].T)
        self.scale, self.zero_point = torch.cat(scales, 1), torch.cat(zero_points, 1) if zero_points else None
        self.target = torch.cat([weight.T for weight in layers.weights], 1)[order]
        self.group = (position.flip(0) if regrouped else order) // width

    def grid(self, block: slice = slice(None)) -> Grid:
        """The scale and zero point of each value in these columns."""
        groups = self.group[block]
        return self.scale[groups], None if self.zero_point is None else self.zero_point[groups]

    def unstack(self, codes: Tensor) -> list[QuantizedWeight]:
        """Each layer's part of the `[K, N]` codes."""
        restore, results, start = self.order.argsort(), [], 0
        g_idx = self.group[restore] if self.args.actorder == "group" else None
        for size, rule in zip(self.sizes, self.rules, strict=True):
            rows = slice(start, start + size, self.args.tile(size, len(restore))[0])
            scale, zero_point = self.scale[:, rows].T, None if self.zero_point is None else self.zero_point[:, rows].T
            own = codes[restore, start : start + size].T.contiguous()
            results.append(QuantizedWeight(self.args, own, scale, zero_point, rule.global_scale, g_idx))
            start += size
        return results


def column_loop(columns: StackedColumns, lower: Tensor, block_size: int = MAX_BLOCK_COLUMNS) -> Tensor:
    """GPTQ's column loop; returns `[K, N]` codes. Updates across blocks are batched."""
    target, block_size = columns.target, min(block_size, MAX_BLOCK_COLUMNS)
    codes, errors = torch.empty_like(target), torch.empty_like(target)
    for stop in range(len(target), 0, -block_size):
        block = slice(max(stop - block_size, 0), stop)
        feedback = (lower[block.start :, block] / lower.diagonal()[block]).T
        within, across = feedback.split([len(feedback), len(target) - stop], 1)
        wanted, grid = torch.addmm(target[block], across, errors[stop:]), columns.grid(block)
        codes[block], errors[block] = quantize_columns(wanted, target[block], within, *grid, columns.args)
    return codes
