"""GGUF's block types, and repacking a quantized layer into them.

A row is a run of blocks. `d` is a little-endian float16 scale, and `u` an unsigned code. In "nibbles", byte `j` of `n`
holds column `j` in its low half and column `j + n` in its high half.

    Q4_0    32 columns    d, 16 bytes of nibbles                                  (u - 8) * d
    Q5_0    32 columns    d, the 32 fifth bits, 16 bytes of nibbles               (u - 16) * d
    Q8_0    32 columns    d, 32 int8                                              q * d
    MXFP4   32 columns    the exponent byte, 16 bytes of nibbles                  fp4 * 2 ** (e - 127)
    NVFP4   64 columns    4 FP8 scales, 8 bytes of nibbles for each group of 16   fp4 * s
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.packing import pack_fields
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import decode, spread

#: The bits of each integer type's codes. Each type holds whatever those before it hold.
INTEGER_TYPES = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
#: The number of columns and the number of bytes in a block of each type.
BLOCK_SIZES = {"Q4_0": (32, 18), "Q5_0": (32, 22), "Q8_0": (32, 34), "MXFP4": (32, 17), "NVFP4": (64, 36)}
BLOCK_SIZES |= {kind: (1, dtype.itemsize) for dtype, kind in FLOAT_TYPES.items()}
REMEDY = "Quantize the dense model with `hf-quant quantize MODEL --runtime llama.cpp --output model.gguf`."

#: The columns that share a scale in the integer types.
BLOCK_COLUMNS = 32
#: MXFP6's values are whole eighths, from -60 to 60 of them.
_FP6_STEPS = 8


def block_type(name: str, scheme: Scheme, columns: int, g_idx: Tensor | None = None) -> str:
    """The narrowest GGML type that holds every value of a layer's grid exactly. If there is none, it is an error.

    Without `g_idx`, a layer with act-order is taken to have shuffled columns.
    """
    args = scheme.weights
    if fault := _why_no_type(scheme, columns, g_idx):
        raise UnsupportedError(f"No GGUF type holds {name} ({scheme}) without rounding it again: {fault}. {REMEDY}")
    if args.is_fp4:
        return "NVFP4" if args.is_nvfp4 else "MXFP4"
    return next(kind for kind, bits in INTEGER_TYPES.items() if bits >= _signed_bits(args))


def is_wider(kind: str, args: QuantArgs) -> bool:
    """Whether a GGML type spends more bits on a code than the checkpoint's grid does."""
    return INTEGER_TYPES.get(kind, 4) > args.num_bits


def _signed_bits(args: QuantArgs) -> int:
    """The bits that a code needs as a signed integer, once its zero point is subtracted.

    GGML's types with an offset are not used, since they would round that offset to float16.
    """
    if args.is_mxfp6 or not args.symmetric:
        return args.num_bits + 1
    return args.num_bits


def _why_no_type(scheme: Scheme, columns: int, g_idx: Tensor | None) -> str | None:
    """The reason why no GGML type holds a layer exactly, or None if one does."""
    args = scheme.weights
    block = 2 * BLOCK_COLUMNS if args.is_nvfp4 else BLOCK_COLUMNS
    group = args.tile(1, columns)[1]
    if args.type == "float" and args.num_bits == 8:
        return (
            "the gguf package cannot write llama.cpp's 8-bit floats, which also have just one scale for a whole tensor"
        )
    if _signed_bits(args) > 8:
        return "8-bit codes have no zero point"
    if scheme.has_channel_scale:
        return "llama.cpp does not scale a layer's inputs"
    if columns % block:
        return f"its {columns} columns are no multiple of {block}"
    if group % BLOCK_COLUMNS and group < columns and not args.is_nvfp4:
        return f"{BLOCK_COLUMNS} columns share a scale there, and {group} do here"
    if args.actorder == "group" and (g_idx is None or g_idx.reshape(-1, BLOCK_COLUMNS).diff().any()):
        return "act-order has scattered the columns of its groups"
    return None


def pack(kind: str, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> tuple[Tensor, float]:
    """Repack a layer's stored tensors as blocks: uint8 `[N, row bytes]`, and the relative L2 change of the weight.

    Only the rounding of scales to float16 can change the weight. NVFP4's global scale is not among the blocks.
    """
    if scheme.weights.is_fp4:
        return _pack_fp4(kind, tensors), 0.0
    weight = decode(scheme, tensors, columns)
    rows = len(weight.codes)
    steps = _FP6_STEPS if scheme.weights.is_mxfp6 else 1
    groups = torch.arange(columns) // scheme.weights.tile(rows, columns)[1] if weight.g_idx is None else weight.g_idx

    def per_block(per_tile: Tensor) -> Tensor:
        values = spread(per_tile, scheme.weights, rows, columns, groups[::BLOCK_COLUMNS])
        return values.expand(rows, -1)[..., None].contiguous()

    codes = weight.codes.reshape(rows, -1, BLOCK_COLUMNS)
    scale = per_block(weight.scale) / steps
    if weight.zero_point is not None:
        codes -= per_block(weight.zero_point)
    codes *= steps
    lengths = codes.norm(dim=-1, keepdim=True).double()
    # The scale of a block of zeros is arbitrary, and need not fit.
    half = scale.masked_fill(lengths == 0, 0).half()
    change = ((half.double() - scale) * lengths).norm() / (scale * lengths).norm().clamp(min=1e-300)
    return torch.cat([half.view(torch.uint8), *_code_bytes(kind, codes.to(torch.int8))], -1).flatten(1), float(change)


def _code_bytes(kind: str, codes: Tensor) -> list[Tensor]:
    """The bytes that follow the scale in each block, from int8 codes `[N, blocks, 32]`."""
    if kind == "Q8_0":
        return [codes.view(torch.uint8)]
    unsigned = (codes + 2 ** (INTEGER_TYPES[kind] - 1)).view(torch.uint8)
    if kind == "Q4_0":
        return [_nibbles(unsigned)]
    fifth_bits = pack_fields(unsigned.flatten(1) >> 4, 1).flatten().view(torch.uint8)
    return [fifth_bits.reshape(len(codes), -1, 4), _nibbles(unsigned & 15)]


def _pack_fp4(kind: str, tensors: Mapping[str, Tensor]) -> Tensor:
    """The blocks of an MXFP4 or NVFP4 layer. The codes and the bytes of the scales only move, and keep their values."""
    pairs = tensors["weight_packed"]
    groups_per_block = 4 if kind == "NVFP4" else 1
    scales = tensors["weight_scale"].view(torch.uint8).reshape(len(pairs), -1, groups_per_block)
    codes = torch.stack([pairs & 15, pairs >> 4], -1).reshape(*scales.shape, -1)
    if kind == "NVFP4":
        # llama.cpp reads these scales as unsigned, so a sign goes to the codes.
        codes = codes ^ (scales[..., None] >> 7 << 3)
        scales = scales & 127
    return torch.cat([scales, _nibbles(codes).flatten(2)], -1).flatten(1)


def _nibbles(codes: Tensor) -> Tensor:
    """The codes packed two to a byte: the last dimension's first half in the low bits, its second in the high bits."""
    low, high = codes.chunk(2, -1)
    return low | high << 4
