"""GPTQ (Frantar et al., arXiv 2210.17323): round one column at a time, and let the rest absorb the error.

This is the equivalent LDL form of Chee et al. (arXiv 2307.13304), which needs one Cholesky factor and no
inverse. With `H = L Lᵀ` and `e = w - ŵ`, the loss `|Lᵀ e|²` has the terms `Σ_{j ≥ k} L[j, k] e[j]`. So columns
are visited from last to first, and column k rounds `w[k] + Σ_{j > k} L[j, k] / L[k, k] · e[j]`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hf_quant_plugin.algorithms.base import Cost, Needs, Quantizer
from hf_quant_plugin.algorithms.observers import Grid, GridRule, observe
from hf_quant_plugin.algorithms.statistics import HessianFactor, InputStatistics
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.kernels.column_loop import MAX_BLOCK_COLUMNS, quantize_columns


class Gptq(Quantizer):
    name = "GPTQModifier"
    takes_actorder = True
    block_size: PositiveInt = 128
    dampening_frac: float = Field(0.01, ge=0, le=1e6)

    @property
    def needs(self) -> Needs:
        return Needs(statistics={"hessian"})

    def quantize(
        self, weights: Sequence[Tensor], rules: Sequence[GridRule], statistics: InputStatistics
    ) -> list[QuantizedWeight]:
        hessian_factor = statistics.factor(self.dampening_frac, rules[0].args.actorder is not None)
        return gptq(weights, rules, hessian_factor, statistics.power, self.block_size)

    @staticmethod
    def cost(rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        flops = (1.1 * tokens * columns**2 + columns**3 / 3) / len(fused_rows) + rows * columns**2
        return Cost(4 * columns * (3 * columns + 6 * sum(fused_rows)), flops, 0, (200 + columns / 8) / len(fused_rows))

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "actorder": None}  # each group has its own


@dataclass
class Columns:
    """Weights that share an input, stacked and transposed so that a column is contiguous, with their grids."""

    args: QuantArgs
    target: Tensor  # [K, N] in the curvature's order
    scale: Tensor  # [groups, N]
    zero_point: Tensor | None
    group: Tensor  # [K], the group of each column of `target`

    @classmethod
    def stack(
        cls, weights: Sequence[Tensor], args: QuantArgs, order: Tensor, grid_of: Callable[[int, Tensor], Grid]
    ) -> "Columns":
        """`grid_of(index, columns)` gives the grid of `weights[index][:, columns]`."""
        width = args.tile(*weights[0].shape)[1]
        position = torch.arange(len(order), device=order.device)
        # With actorder "group", neighbours in the order of rounding share a scale.
        regrouped = args.actorder == "group"
        scales, zeros = [], []
        for index, weight in enumerate(weights):
            scale, zero_point = grid_of(index, order.flip(0) if regrouped else position)
            height = args.tile(*weight.shape)[0]
            scales.append(scale.repeat_interleave(height, 0)[: len(weight)].T)
            if zero_point is not None:
                zeros.append(zero_point.repeat_interleave(height, 0)[: len(weight)].T)
        target = torch.cat([weight.T for weight in weights], 1)[order]
        group = (position.flip(0) if regrouped else order) // width
        return cls(args, target, torch.cat(scales, 1), torch.cat(zeros, 1) if zeros else None, group)

    def grid(self, block: slice = slice(None)) -> Grid:
        """The step and zero of each value in these columns."""
        groups = self.group[block]
        return self.scale[groups], None if self.zero_point is None else self.zero_point[groups]

    def unstack(
        self, codes: Tensor, order: Tensor, sizes: list[int], rules: Sequence[GridRule]
    ) -> list[QuantizedWeight]:
        """Undo `stack` for the `[K, N]` codes."""
        restore, results, start = order.argsort(), [], 0
        g_idx = self.group[restore] if self.args.actorder == "group" else None
        for size, rule in zip(sizes, rules, strict=True):
            tile_rows = slice(start, start + size, self.args.tile(size, len(order))[0])
            zero_point = None if self.zero_point is None else self.zero_point[:, tile_rows].T
            own = codes[restore, start : start + size].T.contiguous()
            results.append(
                QuantizedWeight(self.args, own, self.scale[:, tile_rows].T, zero_point, rule.global_scale, g_idx)
            )
            start += size
        return results


def column_loop(columns: Columns, lower: Tensor, block_size: int = MAX_BLOCK_COLUMNS) -> Tensor:
    """GPTQ's pass over the columns; returns `[K, N]` codes. Updates across blocks are batched."""
    target, block_size = columns.target, min(block_size, MAX_BLOCK_COLUMNS)
    codes, errors = torch.empty_like(target), torch.empty_like(target)
    for stop in range(len(target), 0, -block_size):
        block = slice(max(stop - block_size, 0), stop)
        feedback = (lower[block.start :, block] / lower.diagonal()[block]).T
        within, across = feedback.split([len(feedback), len(target) - stop], 1)
        wanted = torch.addmm(target[block], across, errors[stop:])
        codes[block], errors[block] = quantize_columns(
            wanted, target[block], within, *columns.grid(block), columns.args
        )
    return codes


def gptq(
    weights: Sequence[Tensor],
    rules: Sequence[GridRule],
    hessian_factor: HessianFactor,
    importance: Tensor,
    block_size: int = 128,
) -> list[QuantizedWeight]:
    """Quantize `[N, K]` weights that read the same input and have the same `args`."""

    def grid_of(index: int, order: Tensor) -> Grid:
        return observe(weights[index][:, order], rules[index], importance[order])

    columns = Columns.stack(weights, rules[0].args, hessian_factor.order, grid_of)
    codes = column_loop(columns, hessian_factor.lower, block_size)
    return columns.unstack(codes, hessian_factor.order, [len(weight) for weight in weights], rules)
