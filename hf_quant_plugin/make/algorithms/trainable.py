"""Fake quantization of a weight whose rounding is trained, and its straight-through gradients."""

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import Scales
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.observers import tiles


class TrainableWeight:
    """A quantized weight that block tuning can change, with straight-through gradients.

    Its value is `(round(weight / scale + zero_point + offset) - zero_point) * scale`, which at first equals `start`.
    `weight` and `offset` are laid out as `observers.tiles` gives them, and `scale` and `zero_point` broadcast against
    them. The gradients are written out, so that a step keeps no graph and makes few passes over memory.
    """

    def __init__(self, dense: Tensor, start: QuantizedWeight) -> None:
        self.start = start
        self.args = start.args
        self.grid = start.args.grid
        self._order = None if start.g_idx is None else start.g_idx.argsort(stable=True)
        self.scales = start.scales
        self.offset: Tensor | None = None
        self.weight = self.tile(dense)
        # Codes that compensate for each other's errors, as GPTQ's do, are not those of the dense weight.
        if not torch.equal(self.quantized().codes, start.codes):
            self.weight = self.tile(start.dequantize())

    @property
    def scales(self) -> Scales:
        """The present scales and zero points, one for each tile."""
        zero_point = None if self.zero_point is None else self.zero_point[..., 0]
        return self._scales._replace(scale=self.scale[..., 0], zero_point=zero_point)

    @scales.setter
    def scales(self, scales: Scales) -> None:
        self._scales = scales
        self.scale: Tensor = scales.scale[..., None]
        self.zero_point: Tensor | None = None if scales.zero_point is None else scales.zero_point[..., None]

    def tile(self, matrix: Tensor) -> Tensor:
        """A `[N, K]` matrix in the tiled layout of `weight`."""
        return tiles(matrix if self._order is None else matrix[:, self._order], self.args)

    def grouped(self, tiled: Tensor) -> Tensor:
        """A tiled tensor as a `[N, K]` matrix in which the columns of each group stand side by side."""
        rows, columns = self.start.codes.shape
        matrix = tiled.unflatten(2, self.args.tile(rows, columns)).transpose(1, 2).flatten(2).flatten(0, 1)
        return matrix[:rows, :columns]

    def untile(self, tiled: Tensor) -> Tensor:
        """A tiled tensor as a `[N, K]` matrix with its columns in their original order: the inverse of `tile`."""
        return self.grouped(tiled) if self._order is None else self.grouped(tiled)[:, self._order.argsort()]

    def unrounded(self) -> Tensor:
        """The tiled codes before rounding and clipping."""
        if self.grid.has_signed_scales:
            codes = self.grid.unrounded(self.weight, self.scale, self.zero_point)
            return codes if self.offset is None else codes.add_(self.offset)
        codes = self.weight / self.scale if self.offset is None else self.offset.addcdiv(self.weight, self.scale)
        return codes if self.zero_point is None else codes.add_(self.zero_point)

    def values(self) -> Tensor:
        """The `[N, K]` fake-quantized weight."""
        return self.untile(self.grid.from_codes(self.grid.round(self.unrounded()), self.scale, self.zero_point))

    def quantized(self) -> QuantizedWeight:
        """The present codes, scales and zero points, as a weight that can be stored."""
        codes = self.untile(self.grid.round(self.unrounded()))
        return QuantizedWeight.of(self.args, codes, self.scales, self.start.g_idx)

    def backward(self, values: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The gradients of `weight`, `log(scale)` and `zero_point`, given `values()` and the loss's gradient there.

        The gradient of `offset` is that of `weight` times the scale. Rounding passes a gradient through, and clipping
        does not. On llama.cpp's grids, whose scales are not trained, only the first gradient has a meaning.
        """
        gradient = self.tile(gradient)
        codes = self.unrounded()
        bottom, top = self.grid.code_range
        # An integer's code is clipped only once it would round to a value outside the range.
        margin = 0.5 if self.grid.is_uniform else 0.0
        inside = codes.clamp(bottom - margin, top + margin).eq_(codes).mul_(gradient)
        terms = torch.mul(gradient, self.tile(values), out=codes).addcmul_(inside, self.weight, value=-1)
        zero_point_gradient = (
            None if self.zero_point is None else (inside - gradient).sum(-1, keepdim=True) * self.scale
        )
        return inside, terms.sum(-1, keepdim=True), zero_point_gradient
