"""The interface of a grid: its codes, how values are rounded to them, its scales, and how both are stored.

Codes, scales and zero points are float32 here. A code is the grid's value before scaling, such as -8 or 1.5, and not
the bit field that stores it. A scale is always one that the format can store, so weights are quantized with the very
scale that a reader will see.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

#: A tensor's shape and dtype.
TensorSpec = tuple[tuple[int, ...], torch.dtype]


class Scales(NamedTuple):
    """What turns a weight's codes into values. A tile is the part of a weight that shares one scale."""

    #: One scale for each tile, `[tile rows, tile columns]`.
    scale: Tensor
    #: The zero points of an asymmetric grid, in the shape of `scale`. See `Grid.has_offset` for their unit.
    zero_point: Tensor | None = None
    #: NVFP4's global scale, `[1]`. `scale` is already divided by it.
    global_scale: Tensor | None = None
    #: On a grid with blocks, the `[N, blocks]` number of which each scale in a block is a whole multiple.
    block_scale: Tensor | None = None
    #: The same for the zero points.
    block_offset: Tensor | None = None


class Layout(NamedTuple):
    """The facts beside its grid that decide how a `[rows, columns]` weight is stored."""

    rows: int
    columns: int
    #: The number of tiles down and across.
    tiles: tuple[int, int]
    #: The name of the kind of tile in compressed-tensors, such as "group".
    strategy: str
    #: Whether integer codes are bit fields in int32 words, and not one to a byte.
    packed: bool

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """The stored shape of one value per tile."""
        return (1,) if self.strategy == "tensor" else self.tiles


class Grid(ABC):
    """The set of values that a quantized tensor can hold. Each grid exists once, so `is` compares two of them."""

    #: The grid's name in messages, such as "int4", "nvfp4" or "Q4_K".
    name: str
    #: The bits of a stored code.
    bits: int
    #: The lowest and the highest code.
    code_range: tuple[float, float]
    #: Whether the grid has no zero points.
    symmetric = True
    #: Whether a zero point is a float offset, as in `code * scale - zero_point`. Otherwise it is a whole code, as in
    #: `(code - zero_point) * scale`.
    has_offset = False
    #: Whether a scale may be negative or zero.
    has_signed_scales = False
    #: Whether the codes are the whole numbers in `code_range`.
    is_uniform = False
    #: The codes in rising order, if they are entries of a table and follow no rule.
    levels: tuple[int, ...] | None = None
    #: The columns that share a scale, if the grid leaves no choice.
    group_size: int | None = None
    #: The columns whose scales are whole multiples of one number, and so are chosen together.
    block_size: int | None = None
    #: The number of which a row's length must be a multiple.
    column_multiple = 1
    #: Whether the scales are stored relative to one more scale for the whole tensor.
    has_global_scale = False
    #: Whether the scales are powers of two, stored as exponents.
    has_exponent_scales = False
    #: Whether compressed-tensors knows the grid. Otherwise only this package reads it from a folder.
    is_portable = True

    @property
    @abstractmethod
    def noise_variance(self) -> float:
        """The variance of the rounding error, as a share of the square of the tile's largest value.

        It is 0 if each value's error is relative to that value, so that no scale changes it.
        """

    @property
    def range_factors(self) -> list[float]:
        """The multiples of a tile's min-max range that a search for its best scale should try."""
        return [1.0]

    @property
    def rounding_constants(self) -> tuple[float, float, float, float]:
        """The constants with which compiled code rounds to the grid, unless it has `levels`.

        They are the lowest code, the highest, the power of two up to which codes are evenly spaced, and a factor.
        Adding that factor times a value's power of two pushes out the bits that the grid lacks.
        """
        return *self.code_range, 256.0, 1.5 * 2**15

    def round(self, x: Tensor) -> Tensor:
        """The nearest code to each value of `x`. Ties go to the even code."""
        return x.clamp(*self.code_range).round_()

    def spacing(self, codes: Tensor) -> Tensor | None:
        """The distance between neighbouring codes around each of the unrounded `codes`, or None if it is always 1."""
        return None

    def unrounded(self, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        """The values `x` in units of codes, before rounding and clipping."""
        return x / scale if zero_point is None else x / scale + zero_point

    def to_codes(self, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        """The codes that round-to-nearest gives the values `x`, with this scale and zero point."""
        return self.round(self.unrounded(x, scale, zero_point))

    def from_codes(self, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        """The values that codes stand for."""
        return (codes if zero_point is None else codes - zero_point) * scale

    def fake_quantize(self, x: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
        """The nearest values to `x` that the grid can express: `x` quantized and dequantized again."""
        return self.from_codes(self.to_codes(x, scale, zero_point), scale, zero_point)

    def storable_scale(self, scale: Tensor, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
        """The nearest positive scale that can be stored. `dtype` is the model's, which most grids use for scales."""
        dtype = torch.float32 if dtype == torch.float64 else dtype  # Scales are computed and applied in float32.
        stored = scale.clamp(max=torch.finfo(dtype).max).to(dtype).float()
        # A scale that underflows in float16 becomes its smallest; only an empty range gets the customary epsilon.
        stored = stored.clamp(min=2.0**-24 if dtype == torch.float16 else torch.finfo(torch.float32).tiny)
        return stored.masked_fill(scale == 0, torch.finfo(dtype).eps)

    def cover(
        self, low: Tensor, high: Tensor, dtype: torch.dtype = torch.float32, global_scale: Tensor | None = None
    ) -> Scales:
        """The min-max scales for tiles whose values lie in `[low, high]`, widened to hold 0."""
        low, high = low.float().clamp(max=0), high.float().clamp(min=0)
        bottom, top = self.code_range
        scale = divide(torch.maximum(-low, high), (top - bottom) / 2)
        return Scales(self.storable_scale(scale, dtype, global_scale), global_scale=global_scale)

    @abstractmethod
    def code_specs(self, layout: Layout) -> dict[str, TensorSpec]:
        """The name, shape and dtype of each stored tensor that holds the codes."""

    @abstractmethod
    def pack_codes(self, codes: Tensor, layout: Layout) -> dict[str, Tensor]:
        """The values of the tensors of `code_specs`, which the caller casts to their dtypes."""

    @abstractmethod
    def unpack_codes(self, tensors: Mapping[str, Tensor], layout: Layout) -> Tensor:
        """The `[N, K]` codes in a layer's stored tensors."""

    def scale_specs(self, layout: Layout, dtype: torch.dtype) -> dict[str, TensorSpec]:
        """The name, shape and dtype of each stored tensor that holds scales or zero points. `dtype` is the model's."""
        return {"weight_scale": (layout.scale_shape, dtype)}

    def pack_scales(self, scales: Scales, layout: Layout) -> dict[str, Tensor]:
        """The values of the tensors of `scale_specs`, which the caller casts to their dtypes and shapes."""
        return {"weight_scale": scales.scale}

    def unpack_scales(self, tensors: Mapping[str, Tensor], layout: Layout) -> Scales:
        """The scales in a layer's stored tensors."""
        return Scales(tensors["weight_scale"].float().reshape(layout.tiles))

    def __repr__(self) -> str:
        return self.name


def divide(x: Tensor, divisor: float) -> Tensor:
    """`x / divisor`, as a true division on every device.

    Given a plain number, CUDA multiplies by its reciprocal. The last bit matters, since a range's end lands on a tie.
    """
    return x / (divisor if x.is_cpu else x.new_full((), divisor))
