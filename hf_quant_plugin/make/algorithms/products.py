"""Large matrix products in the device's fast precision. Their results, and all sums of them, are float32.

A device with bfloat16 instructions multiplies that type several times as fast as float32. Other x86 CPUs multiply
8-bit by 16-bit integers about half as fast again, in the C kernels. Both round each operand by less than 1%.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_plugin.formats.scheme import INT_BYTES, QuantArgs, Scheme
from hf_quant_plugin.formats.storage import row_strips
from hf_quant_plugin.kernels import select_kernel
from hf_quant_plugin.kernels.devices import Precision

#: A matrix with a shorter side is multiplied in float32, since converting it would cost more than it saves.
_SHORTEST_SIDE = 256
_NARROWEST_INPUTS = 2048
#: The number of values in a row that share a scale, in a matrix of 8-bit integers.
_GROUP = 64
_INT8 = Scheme(weights=QuantArgs(num_bits=8, strategy="group", group_size=_GROUP), format=INT_BYTES)
#: A matrix is rounded to integers in strips of about this many values, which stay in the cache.
_STRIP = 1 << 17


def precision_for(shape: tuple[int, ...], precision: Precision) -> Precision:
    """`precision`, or float32 for a matrix of this shape if it is too small to gain."""
    return precision if min(shape) >= _SHORTEST_SIDE else "float32"


def precision_for_inputs(width: int, precision: Precision) -> Precision:
    """`precision`, or float32 if a batch of inputs this wide takes longer to round to integers than that saves."""
    return "float32" if precision == "int8" and width < _NARROWEST_INPUTS else precision


def operand_dtype(shape: tuple[int, ...], precision: Precision) -> torch.dtype:
    """The float dtype for a matrix of this shape that changes between products, and so cannot be held as integers."""
    return torch.bfloat16 if precision_for(shape, precision) == "bfloat16" else torch.float32


def product(left: Tensor, right: Tensor) -> Tensor:
    """The float32 result of `left @ right`, multiplied in the dtype of `right`."""
    return (left.to(right.dtype) @ right).float()


class FastMatrix:
    """A `[N, K]` matrix that is converted to a fast precision once, for several products `x @ matrix.T`."""

    def __init__(self, matrix: Tensor, precision: Precision) -> None:
        self.precision = precision_for(matrix.shape, precision)
        self._scale: Tensor | None = None
        if self.precision == "int8":
            self._values, self._scale = _to_integers(matrix)
        else:
            self._values = matrix.to(operand_dtype(matrix.shape, precision))

    def multiply(self, x: Tensor, rows: slice = slice(None)) -> Tensor:
        """The float32 product `x @ matrix[rows].T` for `[..., K]` inputs."""
        values = self._values[rows]
        if self._scale is None:
            return product(x, values.T)
        columns = values.shape[1]
        kernel = select_kernel(_INT8, {"weight": values, "weight_scale": self._scale[rows]}, columns)
        return kernel(x if x.shape[-1] == columns else pad(x, (0, columns - x.shape[-1])), None)

    def add_product(self, total: Tensor, x: Tensor, rows: slice = slice(None)) -> None:
        """Add `x @ matrix[rows].T` to `total`, for `[M, K]` inputs."""
        if self.precision == "float32":
            total.addmm_(x, self._values[rows].T)
            return
        # A product that is as large as `total` would double the memory that the sums take.
        for part, inputs in zip(total.split(512), x.split(512), strict=True):
            part += self.multiply(inputs, rows)


def _to_integers(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes of a matrix, padded with zeros to whole groups, and the float32 scale of each group."""
    rows, columns = matrix.shape
    groups = -(-columns // _GROUP)
    codes = torch.empty(rows, groups, _GROUP, dtype=torch.int8, device=matrix.device)
    scale = matrix.new_empty(rows, groups, 1)
    for strip in row_strips(rows, columns, _STRIP):
        values = pad(matrix[strip], (0, -columns % _GROUP)).unflatten(1, (groups, _GROUP))
        scale[strip] = values.abs().amax(-1, keepdim=True).div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
        codes[strip] = values.div_(scale[strip]).round_()
    return codes.flatten(1), scale[..., 0]
