"""Realign's sweeps, which lower the loss `|X (W - Ŵ)ᵀ|²` of a quantized weight one block of columns at a time.

For each block, one matrix product gives the loss's gradient. Least squares then moves the scales of the block's groups,
and coordinate descent its codes, while all other columns are held.
"""

import torch
from torch import Tensor

from hf_quant_plugin.make.algorithms.column_loop import MAX_BLOCK_COLUMNS, quantize_columns
from hf_quant_plugin.make.algorithms.gptq import StackedColumns
from hf_quant_plugin.make.algorithms.products import product


def sweep(columns: StackedColumns, codes: Tensor, hessian: Tensor, count: int, refit: bool, dtype: torch.dtype) -> None:
    """Improve the `[K, N]` codes in place for `count` sweeps, and with `refit` the scales of `columns` too.

    `hessian` is in the order of `columns`. The gradients are multiplied in `dtype`.
    """
    grid = columns.args.grid
    errors = (columns.target - grid.from_codes(codes, *columns.scales_at())).to(dtype)
    width = columns.group_size if refit else 1
    # A block holds whole groups, since a group's scale is fitted to all its members.
    blocks = columns.group.argsort(stable=True).split(max(MAX_BLOCK_COLUMNS // width, 1) * width)
    for _ in range(count):
        for members in blocks:
            rows = hessian[members]
            block = _Block(columns, members, codes[members], product(rows, errors), rows[:, members])
            if refit:
                block.refit_scales()
            block.descend()
            codes[members] = block.codes
            values = grid.from_codes(block.codes, *columns.scales_at(members))
            errors[members] = (columns.target[members] - values).to(dtype)


class _Block:
    """B columns that are being improved, whose places in `columns` are `members`.

    `codes` is `[B, N]`, and so is `gradient`, their rows of `H (target - quantized values)`. `coupling` is their
    `[B, B]` part of H.
    """

    def __init__(
        self, columns: StackedColumns, members: Tensor, codes: Tensor, gradient: Tensor, coupling: Tensor
    ) -> None:
        self.columns, self.members = columns, members
        self.codes, self.gradient, self.coupling = codes, gradient, coupling

    def refit_scales(self) -> None:
        """Move each group's scale to its least-squares value for the present codes, and update the gradient."""
        columns = self.columns
        width = columns.group_size
        for index, group in enumerate(columns.group[self.members[::width]].tolist()):
            own = slice(index * width, (index + 1) * width)
            scale = columns.scale[group]
            levels = self.codes[own] if columns.zero_point is None else self.codes[own] - columns.zero_point[group]
            response = self.coupling[:, own] @ levels
            energy = (response[own] * levels).sum(0)
            wanted = scale + (self.gradient[own] * levels).sum(0) / energy.clamp(min=1e-30)
            parts = zip(wanted.clamp(scale / 2, scale * 2).split(columns.sizes), columns.rules, strict=True)
            new = torch.cat([rule.storable(part) for part, rule in parts])
            self.gradient.addcmul_(response, scale - new)
            scale.copy_(new)

    def descend(self) -> None:
        """Give each column in turn its best codes while the others are held. The loss never rises.

        The gradient is updated only for the columns that are still to come.
        """
        args = self.columns.args
        for stop in range(len(self.codes), 0, -MAX_BLOCK_COLUMNS):
            part = slice(max(stop - MAX_BLOCK_COLUMNS, 0), stop)
            diagonal = self.coupling.diagonal()[part, None]
            scales = self.columns.scales_at(self.members[part])
            values = args.grid.from_codes(self.codes[part], *scales)
            wanted = torch.addcdiv(values, self.gradient[part], diagonal)
            self.codes[part], undone = quantize_columns(
                wanted, values, self.coupling[part, part] / diagonal, *scales, args
            )
            self.gradient[: part.start].addmm_(self.coupling[: part.start, part], undone)
