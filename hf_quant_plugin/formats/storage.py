"""The tensors that hold one quantized Linear with N outputs and K inputs, under their on-disk names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import Layout, Scales, TensorSpec
from hf_quant_plugin.formats.packing import take_fields
from hf_quant_plugin.formats.scheme import PACKED_INT, SCALED_PACKED_INT, QuantArgs, Scheme

#: The name of the float32 `[K]` factors that multiply the input before anything else. Only SCALED_PACKED_INT has them.
CHANNEL_SCALE = "input_channel_scale"

#: The stored tensors that have a row for each row of tiles.
_PER_TILE = frozenset(f"weight_{kind}" for kind in ("scale", "zero_point", "offset", "block_scale", "block_offset"))
#: The fewest and the most weights that `decode_strips` takes at once.
_SMALLEST_STRIP, _LARGEST_STRIP = 1 << 18, 1 << 23


@dataclass
class QuantizedWeight:
    """A quantized weight before packing: its codes, scales and zero points. All but `g_idx` are float32."""

    args: QuantArgs
    #: The codes, `[N, K]`.
    codes: Tensor
    #: This field and the next two, and the last two, are those of `Scales`.
    scale: Tensor
    zero_point: Tensor | None = None
    global_scale: Tensor | None = None
    #: The group of each column, `[K]`, if the groups are not runs of neighbouring columns.
    g_idx: Tensor | None = None
    block_scale: Tensor | None = None
    block_offset: Tensor | None = None

    @classmethod
    def of(cls, args: QuantArgs, codes: Tensor, scales: Scales, g_idx: Tensor | None = None) -> "QuantizedWeight":
        """The weight that has these codes and scales."""
        return cls(args, codes, g_idx=g_idx, **scales._asdict())

    @property
    def scales(self) -> Scales:
        """All that turns the codes into values."""
        return Scales(self.scale, self.zero_point, self.global_scale, self.block_scale, self.block_offset)

    def spread(self, per_tile: Tensor) -> Tensor:
        """Expand one value per tile so that it broadcasts against `codes`."""
        return spread(per_tile, self.args, self.codes.shape[0], self.codes.shape[1], self.g_idx)

    def dequantize(self) -> Tensor:
        """The float32 `[N, K]` weight that the codes stand for."""
        zero_point = None if self.zero_point is None else self.spread(self.zero_point)
        return self.args.grid.from_codes(self.codes, self.spread(self.scale), zero_point)


def spread(per_tile: Tensor, args: QuantArgs, rows: int, columns: int, g_idx: Tensor | None = None) -> Tensor:
    """Expand one value per tile so that it broadcasts against a `[rows, columns]` matrix."""
    height, width = args.tile(rows, columns)
    if 1 < height < rows:
        per_tile = per_tile.repeat_interleave(height, 0)[:rows]
    if g_idx is not None:
        return per_tile[:, g_idx.long()]
    return per_tile.repeat_interleave(width, 1)[:, :columns] if width < columns else per_tile


def tile_counts(args: QuantArgs, rows: int, columns: int) -> tuple[int, int]:
    """How many tiles, each with a scale of its own, a `[rows, columns]` matrix has down and across."""
    height, width = args.tile(rows, columns)
    return -(-rows // height), -(-columns // width)


def is_packed_int(scheme: Scheme) -> bool:
    """Whether a scheme stores integer codes as bit fields in int32 words."""
    return scheme.format in (PACKED_INT, SCALED_PACKED_INT)


def _layout(scheme: Scheme, rows: int, columns: int) -> Layout:
    args = scheme.weights
    return Layout(rows, columns, tile_counts(args, rows, columns), args.strategy, is_packed_int(scheme))


def tensor_specs(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> dict[str, TensorSpec]:
    """The name, shape and dtype of each tensor of a stored layer but its bias. `dtype` is the model's."""
    args = scheme.weights
    inputs = scheme.input_activations
    layout = _layout(scheme, rows, columns)
    specs = args.grid.scale_specs(layout, dtype) | args.grid.code_specs(layout)
    if args.actorder == "group":
        specs["weight_g_idx"] = ((columns,), torch.int32)
    if scheme.has_channel_scale:
        specs[CHANNEL_SCALE] = ((columns,), torch.float32)
    if inputs and inputs.grid.has_global_scale:
        specs["input_global_scale"] = ((1,), torch.float32)
    elif inputs and not inputs.dynamic:
        specs["input_scale"] = ((1,), dtype)
        if not inputs.symmetric:
            specs["input_zero_point"] = ((1,), torch.int8)
    return specs


def stored_bytes(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> int:
    """The size in bytes of a `[rows, columns]` layer of this scheme, with its scales and without its bias."""
    return sum(math.prod(shape) * kind.itemsize for shape, kind in tensor_specs(scheme, rows, columns, dtype).values())


def encode(scheme: Scheme, weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """Pack a quantized weight into the `weight*` tensors of `tensor_specs`."""
    grid = scheme.weights.grid
    rows, columns = weight.codes.shape
    layout = _layout(scheme, rows, columns)
    values = grid.pack_scales(weight.scales, layout) | grid.pack_codes(weight.codes, layout)
    if weight.g_idx is not None:
        values["weight_g_idx"] = weight.g_idx.clone()
    specs = tensor_specs(scheme, rows, columns, dtype)
    return {name: value.to(specs[name][1]).reshape(specs[name][0]).contiguous() for name, value in values.items()}


def row_strips(rows: int, columns: int, size: int) -> list[slice]:
    """Consecutive ranges that cover the rows of a matrix, each with at most `size` values or else with one row."""
    height = max(size // max(columns, 1), 1)
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def joining_multiple(scheme: Scheme) -> int:
    """The number of rows that `join_rows` needs a multiple of. Zero points are packed down the rows, 32 at a time."""
    return 1 if scheme.weights.symmetric else 32


def join_rows(strips: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """The stored tensors of one weight, given those that `encode` made of consecutive strips of its rows.

    No scale may span rows. Each strip but the last must have a multiple of `joining_multiple` rows.
    """
    joined = dict(strips[0])
    if len(strips) > 1:
        for name in joined.keys() & {*_PER_TILE, "weight", "weight_packed"}:
            joined[name] = torch.cat([strip[name] for strip in strips])
        if (shape := joined.get("weight_shape")) is not None:
            joined["weight_shape"] = shape.new_tensor([len(joined["weight_packed"]), int(shape[1])])
    return joined


def decode(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> QuantizedWeight:
    """Unpack a layer's stored tensors into a QuantizedWeight, as the inverse of `encode`.

    The older packing, and zero points that are stored as int8, are read too.
    """
    args = scheme.weights
    layout = _layout(scheme, len(tensors["weight_packed" if "weight_packed" in tensors else "weight"]), columns)
    codes, scales = args.grid.unpack_codes(tensors, layout), args.grid.unpack_scales(tensors, layout)
    return QuantizedWeight.of(args, codes, scales, tensors.get("weight_g_idx"))


def decode_scales(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> Scales:
    """The scales of a stored layer, without its codes."""
    rows = len(tensors["weight_packed" if "weight_packed" in tensors else "weight"])
    return scheme.weights.grid.unpack_scales(tensors, _layout(scheme, rows, columns))


def decode_strips(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> Iterator[tuple[slice, Tensor]]:
    """A stored weight in strips: the range of each strip's rows, and their dequantized float32 values.

    Decoding takes up to 20 bytes for each weight. In strips, that is under 2 for each weight of a large layer.
    """
    codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    rows = len(codes)
    size = min(max(rows * columns // 16, _SMALLEST_STRIP), _LARGEST_STRIP)
    if len(strips := row_strips(rows, columns, size)) <= 1:
        yield slice(0, rows), decode(scheme, tensors, columns).dequantize()
        return
    for strip in strips:
        yield strip, decode_rows(scheme, tensors, columns, torch.arange(strip.start, strip.stop, device=codes.device))


def decode_rows(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int, ids: Tensor) -> Tensor:
    """The rows `ids` of a stored weight, dequantized to float32. No other row is read."""
    args = scheme.weights
    codes = "weight_packed" if "weight_packed" in tensors else "weight"
    rows = len(tensors[codes])
    if not len(ids):
        return torch.empty(0, columns, dtype=torch.float32, device=ids.device)
    # Unlike indexing, `index_select` refuses negative ids.
    taken = {**tensors, codes: tensors[codes].index_select(0, ids)}
    height, width = args.tile(rows, columns)
    tiles = tile_counts(args, rows, columns)
    for name in tensors.keys() & _PER_TILE:
        if name == "weight_zero_point" and tensors[name].dtype == torch.int32:
            taken[name] = take_fields(tensors[name].T, args.num_bits, rows, ids).T.float() - 2 ** (args.num_bits - 1)
        else:
            taken[name] = tensors[name].reshape(tiles[0], -1).index_select(0, ids // height if height > 1 else ids)
    if height > 1:
        scheme = scheme.model_copy(update={"weights": args.replace(strategy="block", block_structure=(1, width))})
    return decode(scheme, taken, columns).dequantize()
