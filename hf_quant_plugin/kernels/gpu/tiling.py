"""Describing a layer's tensors to the Triton programs, and refusing those that they would misread."""

import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_quant_plugin.formats import scheme as formats
from hf_quant_plugin.formats.grids import FP8, MXFP4, NVFP4, GgmlGrid
from hf_quant_plugin.formats.packing import packed_width
from hf_quant_plugin.formats.storage import CHANNEL_SCALE, is_packed_int, tensor_specs

#: The columns that a thread decodes at once. At any width they fill whole words.
CHUNK = 32

#: The stored formats that the programs read.
FORMATS = {formats.PACKED_INT, formats.SCALED_PACKED_INT, formats.NVFP4, formats.MXFP4, formats.MXFP8}
FORMATS |= {formats.INT_BYTES, formats.FLOAT_BYTES, formats.NAIVE_BYTES, formats.GGML_PACKED}
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
#: The tensors that the programs read, by argument. `TritonLayer.tensors` and an experts' table have this order.
ARGUMENTS = ("weight", "scales", "zeros", "g_idx", "divisor", "block_scales", "block_zeros", "input_scale")
_KNOWN = {"weight", "weight_packed", "weight_shape", "weight_scale", "weight_global_scale", "weight_zero_point"}
_KNOWN |= {"weight_g_idx", "input_scale", "input_zero_point", "input_global_scale", CHANNEL_SCALE}
_KNOWN |= {"weight_offset", "weight_block_scale", "weight_block_offset"}


@dataclass(frozen=True)
class TritonFormat:
    """The facts about a layer that a Triton program gets as compile-time constants. Its weight is `[N, K]`."""

    N: int
    K: int
    #: The type of the codes: "unsigned", "signed", "e2m1", "e4m3", or "e4m3_native" if the GPU converts that type.
    codes: str
    bits: int
    #: A table of 16 levels for unsigned codes, as four words of bytes that hold each level plus 128. It may be empty.
    levels: tuple[int, ...]
    #: Rows are read as words of 32 bits, or of 8 for native FP8 and for rows that begin inside a word.
    word_bits: int
    row_words: int
    #: The number of words that one load takes.
    vector: int
    #: Decoding leaves each code of a chunk as the float32 `code * 2**(shift - 149)`.
    shifts: tuple[int, ...]
    #: The type of the scales: "float", "e4m3" or "e8m0".
    scales: str
    #: How the zero points are stored: "none", "bytes" or "packed". With "offsets", they are stored like the scales, and
    #: a weight is `code * scale - offset`.
    zeros: str
    #: If the scales and offsets have two levels, their fields' width, the words in a row of them, and what a scale's
    #: field exceeds it by. Otherwise all three are 0.
    scale_bits: int
    scale_words: int
    scale_middle: int
    #: The rows and columns that share a scale, and the scales in a row.
    height: int
    group_size: int
    groups: int
    #: The number of neighbouring columns of a chunk that always share a scale.
    run: int
    has_g_idx: bool
    has_divisor: bool

    @property
    def is_integer(self) -> bool:
        """Whether the codes are integers, and not FP4 or FP8."""
        return self.codes in ("unsigned", "signed")

    @property
    def field_bits(self) -> int:
        """The width of the unsigned integer that a code is decoded to."""
        return 8 if self.levels else self.bits

    @property
    def has_row_scales(self) -> bool:
        """Whether one stored scale serves a whole row, so that it can be applied to the row's sum."""
        return self.groups == 1 and self.zeros != "offsets" and not self.scale_bits


@dataclass(frozen=True)
class TritonLayer:
    """A layer as the Triton programs read it: its format, and views of its tensors by argument name.

    The weight stands in for any tensor that the layer lacks, and is never read in that role.
    """

    format: TritonFormat
    tensors: dict[str, Tensor]


def describe(scheme: formats.Scheme, tensors: Mapping[str, Tensor], columns: int, has_fp8: bool) -> TritonLayer:
    """Describe a packed Linear to the Triton programs. Raises ValueError for a layer that they cannot read.

    The programs check no bounds, and rely on the shapes that are checked here.
    """
    args = scheme.weights
    grid = args.grid
    packed = is_packed_int(scheme) or isinstance(grid, GgmlGrid)
    if scheme.format not in FORMATS or not tensors.keys() <= _KNOWN:
        raise ValueError("there is no GPU kernel for its format")
    weight = tensors["weight_packed" if "weight_packed" in tensors else "weight"]
    scale = tensors["weight_scale"]
    rows = len(weight)
    is_fp4 = grid in (NVFP4, MXFP4)
    bits = args.num_bits if packed or is_fp4 else 8
    _check_tensors(scheme, tensors, rows, columns)
    zeros, g_idx = tensors.get("weight_zero_point"), tensors.get("weight_g_idx")
    height, group_size = args.tile(rows, columns)
    is_integer = packed or grid.is_uniform
    if is_integer:
        codes = "unsigned" if packed else "signed"
    elif is_fp4:
        codes = "e2m1"
    else:
        codes = "e4m3_native" if has_fp8 and columns % 16 == 0 else "e4m3"
    row_bytes = weight.nbytes // rows
    if codes == "e4m3_native":
        word = FP8
    else:
        word = torch.int32 if row_bytes % 4 == weight.data_ptr() % 4 == 0 else torch.uint8
    row_words = row_bytes // word.itemsize
    word_bits = 8 * word.itemsize
    field_bits = 8 if grid.levels else bits
    starts = [index * field_bits % word_bits for index in range(CHUNK)]
    # An integer is masked where it lies if that is within float32's mantissa, and otherwise 16 bits lower.
    shifts = [start if start + field_bits <= 23 else start - 16 for start in starts]
    if not is_integer:
        shifts = [23 if is_fp4 else 29] * CHUNK
    zeros_storage = "none"
    if zeros is not None:
        zeros_storage = "packed" if zeros.dtype == torch.int32 else "bytes"
    elif grid.has_offset:
        zeros, zeros_storage = tensors["weight_offset"], "offsets"
    scale_bits, scale_middle = 0, 0
    if isinstance(grid, GgmlGrid) and grid.scale_bits:
        scale_bits, scale_middle = grid.scale_bits, -grid.multiple_range[0]
    run = 1
    if g_idx is None:
        run = CHUNK if group_size >= columns else math.gcd(CHUNK, group_size)
    format = TritonFormat(
        N=rows,
        K=columns,
        codes=codes,
        bits=bits,
        levels=struct.unpack("<4I", bytes(level + 128 for level in grid.levels)) if grid.levels else (),
        word_bits=word_bits,
        row_words=row_words,
        vector=math.gcd(16 // word.itemsize, row_words, CHUNK * bits // word_bits),
        shifts=tuple(shifts),
        scales={FP8: "e4m3", torch.uint8: "e8m0"}.get(scale.dtype, "float"),
        zeros=zeros_storage,
        scale_bits=scale_bits,
        scale_words=scale.numel() // rows if scale_bits else 0,
        scale_middle=scale_middle,
        height=height,
        group_size=group_size,
        groups=-(-columns // group_size),
        run=run,
        has_g_idx=g_idx is not None,
        has_divisor="weight_global_scale" in tensors,
    )
    words = weight.view(-1).view(word)
    scales = scale.view(torch.int8) if scale.dtype == FP8 else scale
    is_nvfp4 = scheme.input_activations is not None and scheme.input_activations.grid is NVFP4
    input_scale = tensors.get("input_global_scale" if is_nvfp4 else "input_scale")
    shared = map(tensors.get, ("weight_global_scale", "weight_block_scale", "weight_block_offset"))
    found = words, scales, zeros, g_idx, *shared, input_scale
    return TritonLayer(format, {name: words if t is None else t for name, t in zip(ARGUMENTS, found, strict=True)})


def _check_tensors(scheme: formats.Scheme, tensors: Mapping[str, Tensor], rows: int, columns: int) -> None:
    """Raise ValueError unless the weight's tensors have the sizes and dtypes of their scheme, and lie on one device."""
    args = scheme.weights
    device = tensors["weight_scale"].device
    if not rows or not columns or columns % args.grid.column_multiple:
        raise ValueError("its tensors do not match its shape")
    specs = tensor_specs(scheme, rows, columns, torch.float32)
    specs.pop("weight_shape", None)
    tiles = specs["weight_scale"][0]
    if "weight_g_idx" in tensors and args.strategy == "group":
        specs["weight_g_idx"] = (columns,), torch.int32
    if "weight_zero_point" in tensors and tensors["weight_zero_point"].dtype == torch.int8 and args.grid.is_uniform:
        specs["weight_zero_point"] = tiles, torch.int8
    if odd := {name for name in specs.keys() ^ tensors.keys() if name.startswith("weight")} - {"weight_shape"}:
        raise ValueError(f"{min(odd)} does not match its scheme")
    whole_words = {
        "weight_packed": rows * packed_width(columns, args.num_bits, straddle=False),
        "weight_zero_point": packed_width(rows, args.num_bits, straddle=False) * tiles[-1],
    }
    for name in specs.keys() & tensors.keys():
        tensor = tensors[name]
        shape, dtype = specs[name]
        if not tensor.is_contiguous() or tensor.device != device:
            raise ValueError("its tensors must be contiguous and on one device")
        if tensor.numel() != math.prod(shape):
            is_older = dtype == torch.int32 and tensor.numel() == whole_words.get(name)
            raise ValueError("it has the older packing" if is_older else "its tensors do not match its shape")
        if tensor.dtype not in (FLOATS if dtype == torch.float32 else (dtype,)):
            raise ValueError(f"{name} is {tensor.dtype}")
