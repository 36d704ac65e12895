"""GPTQ (Frantar et al., arXiv 2210.17323): quantize one column at a time, and let the rest absorb the error.

For a `[N, K]` weight W and `[tokens, K]` inputs X, the loss is `|X (W - Ŵ)ᵀ|²`, with the `[K, K]` Hessian `H = XᵀX`.
The code uses the equivalent LDL form of Chee et al. (arXiv 2307.13304), which needs one Cholesky factor and no inverse.
With `H = L Lᵀ` and one row's error `e = w - ŵ`, the loss `|Lᵀ e|²` is the sum over k of the squares of
`Σ_{j ≥ k} L[j, k] e[j]`. So columns are visited from last to first, and column k quantizes
`w[k] + Σ_{j > k} L[j, k] / L[k, k] · e[j]`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from hf_quant_plugin.formats.grids import Scales
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.column_loop import MAX_BLOCK_COLUMNS, quantize_columns
from hf_quant_plugin.make.algorithms.modifier import Cost, Layers, Needs, Quantizer
from hf_quant_plugin.make.algorithms.observers import observe
from hf_quant_plugin.make.algorithms.products import product


class Gptq(Quantizer):
    """The GPTQ modifier. `block_size` is the paper's B, and `dampening_frac` its λ as a share of H's mean diagonal."""

    name = "GPTQModifier"
    takes_actorder = True
    block_size: PositiveInt = 128
    dampening_frac: float = Field(0.01, ge=0, le=1e6)

    @property
    def needs(self) -> Needs:
        """What GPTQ needs from calibration: the Hessian of each layer's inputs."""
        return Needs(statistics={"hessian"})

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The weights quantized by GPTQ, on scales that the scheme's observer picks beforehand."""
        factor = layers.statistics.factor(self.dampening_frac, layers.rules[0].args.actorder is not None)

        def scales_of(index: int, columns: Tensor) -> Scales:
            return observe(layers.weights[index][:, columns], layers.rules[index], layers.statistics.power[columns])

        columns = StackedColumns(layers, factor.order, scales_of)
        return columns.unstack(column_loop(columns, factor.lower, self.block_size))

    @staticmethod
    def cost(rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        """The estimated cost of one layer: its column loop, and its share of summing and factoring the Hessian."""
        flops = (1.1 * tokens * columns**2 + columns**3 / 3) / len(fused_rows) + rows * columns**2
        return Cost(4 * columns * (3 * columns + 6 * sum(fused_rows)), flops, 0, (200 + columns / 8) / len(fused_rows))

    def to_dict(self) -> dict[str, Any]:
        """The settings for a saved recipe. `actorder` is None there, since each config group has its own."""
        return {**super().to_dict(), "actorder": None}


class StackedColumns:
    """Weights that share an input, stacked and transposed so that each column is contiguous, with their scales.

    N counts the rows of all the weights. `target` is the `[K, N]` values to quantize, with the columns in `order`, and
    `group` is the `[K]` group of each of those columns. `scale` and `zero_point` are `[groups, N]`. The caller's
    `scales_of(index, columns)` returns the scales and zero points for `layers.weights[index][:, columns]`.
    """

    def __init__(self, layers: Layers, order: Tensor, scales_of: Callable[[int, Tensor], Scales]) -> None:
        self.args = layers.rules[0].args
        self.order = order
        self.rules = layers.rules
        self.sizes = [len(weight) for weight in layers.weights]
        position = torch.arange(len(order), device=order.device)
        # With actorder "group", neighbours in the order of quantization share a scale.
        regrouped = self.args.actorder == "group"
        #: Each weight's scales as they were chosen. `scale` and `zero_point` are the ones to change.
        self.chosen = [scales_of(index, order.flip(0) if regrouped else position) for index in range(len(self.sizes))]
        scales, zero_points = [], []
        for (scale, zero_point, *_), size in zip(self.chosen, self.sizes, strict=True):
            height, width = self.args.tile(size, len(order))
            scales.append(scale.repeat_interleave(height, 0)[:size].T)
            if zero_point is not None:
                zero_points.append(zero_point.repeat_interleave(height, 0)[:size].T)
        self.scale = torch.cat(scales, 1)
        self.zero_point = torch.cat(zero_points, 1) if zero_points else None
        self.target = torch.cat([weight.T for weight in layers.weights], 1)[order]
        self.group_size = width
        self.group = (position.flip(0) if regrouped else order) // width

    def scales_at(self, block: slice | Tensor = slice(None)) -> tuple[Tensor, Tensor | None]:
        """The scale and zero point of each value in a block of B columns, both `[B, N]`."""
        groups = self.group[block]
        return self.scale[groups], None if self.zero_point is None else self.zero_point[groups]

    def quantize_block(self, block: slice, wanted: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and errors of a block of columns on their present scales, as `quantize_columns` defines them."""
        return quantize_columns(wanted, self.target[block], feedback, *self.scales_at(block), self.args)

    def unstack(self, codes: Tensor) -> list[QuantizedWeight]:
        """The quantized weight of each layer, cut from the stacked `[K, N]` codes, with its columns back in place."""
        restore = self.order.argsort()
        results = []
        start = 0
        g_idx = self.group[restore] if self.args.actorder == "group" else None
        for size, chosen in zip(self.sizes, self.chosen, strict=True):
            rows = slice(start, start + size, self.args.tile(size, len(restore))[0])
            scale = self.scale[:, rows].T
            zero_point = None if self.zero_point is None else self.zero_point[:, rows].T
            own = codes[restore, start : start + size].T.contiguous()
            scales = chosen._replace(scale=scale, zero_point=zero_point)
            results.append(QuantizedWeight.of(self.args, own, scales, g_idx))
            start += size
        return results


def column_loop(
    columns: StackedColumns,
    lower: Tensor,
    block_size: int = MAX_BLOCK_COLUMNS,
    dtype: torch.dtype = torch.float32,
    solve: Callable[[slice, Tensor, Tensor], tuple[Tensor, Tensor]] | None = None,
) -> Tensor:
    """The `[K, N]` codes that GPTQ picks for `columns.target`, given the Hessian's `[K, K]` Cholesky factor `lower`.

    As in the paper's lazy batch updates, the errors of all finished blocks reach a block in one matrix product,
    which is multiplied in `dtype`. `solve` may take the place of `StackedColumns.quantize_block`.
    """
    target = columns.target
    block_size = min(block_size, MAX_BLOCK_COLUMNS)
    codes, errors = torch.empty_like(target), torch.empty_like(target, dtype=dtype)
    for stop in range(len(target), 0, -block_size):
        block = slice(max(stop - block_size, 0), stop)
        feedback = (lower[block.start :, block] / lower.diagonal()[block]).T
        within, across = feedback.split([len(feedback), len(target) - stop], 1)
        wanted = product(across, errors[stop:]).add_(target[block])
        codes[block], errors[block] = (solve or columns.quantize_block)(block, wanted, within)
    return codes
