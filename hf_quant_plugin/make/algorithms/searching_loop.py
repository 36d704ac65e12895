"""GPTQ's column loop on llama.cpp's grids, which chooses each group's scales when it reaches the group.

Scales that are chosen beforehand suit weights that the errors of earlier columns then move. Here every trial scale runs
the loop over the group's columns as they have become, and the one with the least loss stays. That needs the columns of
a group to be neighbours in the order of quantization.
"""

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import GgmlGrid
from hf_quant_plugin.make.algorithms.column_loop import quantize_columns
from hf_quant_plugin.make.algorithms.gptq import StackedColumns
from hf_quant_plugin.make.algorithms.scale_trials import best_scales


class SearchingLoop:
    """The solver of one block of `gptq.column_loop`, which changes the scales of `columns` as it goes.

    `columns` starts with `scale_trials.first_scales`, and `lower` is the Hessian's Cholesky factor.
    """

    def __init__(self, columns: StackedColumns, grid: GgmlGrid, lower: Tensor) -> None:
        self.columns = columns
        self.grid = grid
        self.pivots = lower.diagonal().square()
        self.pivots /= self.pivots.mean()
        self.groups: list[int] = columns.group[:: grid.group_size].tolist()
        #: The `[blocks, N]` d and e.
        self.block_scale = _stacked([scales.block_scale for scales in columns.chosen])
        self.block_offset = _stacked([scales.block_offset for scales in columns.chosen])

    def __call__(self, block: slice, wanted: Tensor, feedback: Tensor) -> tuple[Tensor, Tensor]:
        """The codes and errors of a block of whole groups, as `quantize_columns` defines them."""
        columns, size = self.columns, self.grid.group_size
        reference, pivots = columns.target[block], self.pivots[block, None]
        codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
        for stop in range(len(wanted), 0, -size):
            own = slice(stop - size, stop)
            group = self.groups[(block.start + own.start) // size]
            moved = torch.addmm(wanted[own], feedback[own, stop:], errors[stop:])
            within = feedback[own, own]
            scale, offset = best_scales(self.grid, moved, pivots[own], self._units(group), reference[own], within)
            columns.scale[group] = scale
            if columns.zero_point is not None and offset is not None:
                columns.zero_point[group] = offset
            codes[own], errors[own] = quantize_columns(moved, reference[own], within, scale, offset, columns.args)
        return codes, errors

    def _units(self, group: int) -> tuple[Tensor | None, Tensor | None]:
        """The `[N]` d and e of a group's block."""
        if self.block_scale is None or self.grid.block_size is None:
            return None, None
        block = group * self.grid.group_size // self.grid.block_size
        return self.block_scale[block], None if self.block_offset is None else self.block_offset[block]


def _stacked(parts: list[Tensor | None]) -> Tensor | None:
    """The `[N, blocks]` tensors of several weights as one `[blocks, N]` tensor, or None if the grid has none."""
    found = [part.T for part in parts if part is not None]
    return torch.cat(found, 1) if found else None
