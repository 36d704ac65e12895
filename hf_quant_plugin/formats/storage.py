"""The tensors that hold one quantized Linear with N outputs and K inputs, under their on-disk names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quant_plugin.formats.grids import FP8, from_codes
from hf_quant_plugin.formats.packing import (
    fp6_width,
    pack_fields,
    pack_fp4,
    pack_fp6,
    packed_width,
    take_fields,
    unpack_fields,
    unpack_fp4,
    unpack_fp6,
)
from hf_quant_plugin.formats.scheme import PACKED_INT, SCALED_PACKED_INT, QuantArgs, Scheme

#: The name of the float32 `[K]` factors that multiply the input before anything else. Only SCALED_PACKED_INT has them.
CHANNEL_SCALE = "input_channel_scale"

#: A tensor's shape and dtype.
TensorSpec = tuple[tuple[int, ...], torch.dtype]


@dataclass
class QuantizedWeight:
    """A quantized weight before packing: its codes, scales and zero points. All but `g_idx` are float32."""

    args: QuantArgs
    #: The codes, `[N, K]`.
    codes: Tensor
    #: One scale for each tile, `[ceil(N / height), ceil(K / width)]`.
    scale: Tensor
    #: The zero points of an asymmetric grid, in the shape of `scale`.
    zero_point: Tensor | None = None
    #: NVFP4's global scale, `[1]`. `scale` is already divided by it.
    global_scale: Tensor | None = None
    #: The group of each column, `[K]`, if the groups are not runs of neighbouring columns.
    g_idx: Tensor | None = None

    def spread(self, per_tile: Tensor) -> Tensor:
        """Expand one value per tile so that it broadcasts against `codes`."""
        return spread(per_tile, self.args, self.codes.shape[0], self.codes.shape[1], self.g_idx)

    def dequantize(self) -> Tensor:
        """The float32 `[N, K]` weight that the codes stand for."""
        zero_point = None if self.zero_point is None else self.spread(self.zero_point)
        return from_codes(self.codes, self.spread(self.scale), zero_point)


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


def _packs_zero_points(scheme: Scheme) -> bool:
    return is_packed_int(scheme) and scheme.weights.strategy in ("group", "channel")


def tensor_specs(scheme: Scheme, rows: int, columns: int, dtype: torch.dtype) -> dict[str, TensorSpec]:
    """The name, shape and dtype of each tensor of a stored layer but its bias. `dtype` is the model's."""
    args = scheme.weights
    inputs = scheme.input_activations
    tiles = tile_counts(args, rows, columns)
    scale_shape = (1,) if args.strategy == "tensor" else tiles
    if args.is_nvfp4:
        scale_dtype = FP8
    elif args.is_mx:
        scale_dtype = torch.uint8
    else:
        scale_dtype = dtype
    specs: dict[str, TensorSpec] = {"weight_scale": (scale_shape, scale_dtype)}
    if args.is_fp4:
        specs["weight_packed"] = ((rows, columns // 2), torch.uint8)
    elif args.is_mxfp6:
        specs["weight_packed"] = ((rows, fp6_width(columns)), torch.uint8)
    elif is_packed_int(scheme):
        specs["weight_packed"] = ((rows, packed_width(columns, args.num_bits)), torch.int32)
        specs["weight_shape"] = ((2,), torch.int64)
    else:
        specs["weight"] = ((rows, columns), torch.int8 if args.type == "int" else FP8)
    if args.is_nvfp4:
        specs["weight_global_scale"] = ((1,), torch.float32)
    if not args.symmetric:
        packed = ((packed_width(rows, args.num_bits), tiles[1]), torch.int32)
        specs["weight_zero_point"] = packed if _packs_zero_points(scheme) else (scale_shape, torch.int8)
    if args.actorder == "group":
        specs["weight_g_idx"] = ((columns,), torch.int32)
    if scheme.has_channel_scale:
        specs[CHANNEL_SCALE] = ((columns,), torch.float32)
    if inputs and inputs.is_nvfp4:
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
    """Pack a quantized weight into the `weight*` tensors of `tensor_specs`.

    Packed integers carry an offset of `2 ** (bits - 1)`.
    """
    args = scheme.weights
    rows, columns = weight.codes.shape
    offset = 2 ** (args.num_bits - 1)
    values = {"weight_scale": weight.scale}
    if args.is_fp4:
        values["weight_packed"] = pack_fp4(weight.codes)
    elif args.is_mxfp6:
        values["weight_packed"] = pack_fp6(weight.codes)
    elif is_packed_int(scheme):
        values["weight_packed"] = pack_fields(weight.codes + offset, args.num_bits)
        values["weight_shape"] = torch.tensor([rows, columns], device=weight.codes.device)
    else:
        values["weight"] = weight.codes
    if weight.global_scale is not None:
        values["weight_scale"] = weight.scale * weight.global_scale
        values["weight_global_scale"] = weight.global_scale.clone()
    elif args.is_mx:
        values["weight_scale"] = weight.scale.log2().round() + 127
    if weight.zero_point is not None and _packs_zero_points(scheme):
        # Zero points are packed down the rows.
        values["weight_zero_point"] = pack_fields(weight.zero_point.T + offset, args.num_bits).T
    elif weight.zero_point is not None:
        values["weight_zero_point"] = weight.zero_point
    if weight.g_idx is not None:
        values["weight_g_idx"] = weight.g_idx.clone()
    specs = tensor_specs(scheme, rows, columns, dtype)
    return {name: value.to(specs[name][1]).reshape(specs[name][0]).contiguous() for name, value in values.items()}


def decode(scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> QuantizedWeight:
    """Unpack a layer's stored tensors into a QuantizedWeight, as the inverse of `encode`.

    The older packing, and zero points that are stored as int8, are read too.
    """
    args = scheme.weights
    offset = 2 ** (args.num_bits - 1)
    if args.is_fp4:
        codes = unpack_fp4(tensors["weight_packed"])
    elif args.is_mxfp6:
        codes = unpack_fp6(tensors["weight_packed"], columns)
    elif is_packed_int(scheme):
        codes = unpack_fields(tensors["weight_packed"], args.num_bits, columns).float() - offset
    else:
        codes = tensors["weight"].float()
    tiles = tile_counts(args, codes.shape[0], columns)
    scale = tensors["weight_scale"].float().reshape(tiles)
    global_scale = tensors.get("weight_global_scale")
    if global_scale is not None:
        scale = scale / global_scale
    elif args.is_mx:
        scale = torch.exp2(scale - 127)
    zero_point = tensors.get("weight_zero_point")
    if zero_point is not None and zero_point.dtype == torch.int32:
        zero_point = unpack_fields(zero_point.T, args.num_bits, codes.shape[0]).T.float() - offset
    elif zero_point is not None:
        zero_point = zero_point.float().reshape(tiles)
    return QuantizedWeight(args, codes, scale, zero_point, global_scale, tensors.get("weight_g_idx"))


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
    for name in tensors.keys() & {"weight_scale", "weight_zero_point"}:
        if tensors[name].dtype == torch.int32:
            taken[name] = take_fields(tensors[name].T, args.num_bits, rows, ids).T.float() - 2 ** (args.num_bits - 1)
        else:
            taken[name] = tensors[name].reshape(tiles).index_select(0, ids // height if height > 1 else ids)
    if height > 1:
        scheme = scheme.model_copy(update={"weights": args.replace(strategy="block", block_structure=(1, width))})
    return decode(scheme, taken, columns).dequantize()
