"""GGUF's block types, and repacking a quantized layer into them.

`formats/ggml_blocks.py` has their bytes. A grid that is no such type is widened to one that holds its values.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.ggml_blocks import BLOCK_TYPES
from hf_quant_plugin.formats.grids import E4M3, MXFP6, MXFP8, WIDE_GRIDS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import QuantizedWeight, decode, encode, spread

#: The bits of each integer type's codes. Each type holds whatever those before it hold.
INTEGER_TYPES = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
FLOAT_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
#: The number of columns and the number of bytes in a block of each type.
BLOCK_SIZES = {name: (kind.columns, kind.size) for name, kind in BLOCK_TYPES.items()}
BLOCK_SIZES |= {kind: (1, dtype.itemsize) for dtype, kind in FLOAT_TYPES.items()}
REMEDY = "Quantize the dense model with `hf-quant quantize MODEL --recipe Q4_K_M --output model.gguf`."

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
    if own := _own_type(args):
        return own
    return next(kind for kind, bits in INTEGER_TYPES.items() if bits >= _signed_bits(args))


def _own_type(args: QuantArgs) -> str | None:
    """The GGML type that is this very grid, if the grid fixes its scales and there is one."""
    name = args.grid.name.upper()
    return name if name in BLOCK_TYPES else None


def is_wider(kind: str, args: QuantArgs) -> bool:
    """Whether a GGML type spends more bits on a code than the checkpoint's grid does."""
    return BLOCK_TYPES[kind].scheme.weights.num_bits > args.num_bits


def _signed_bits(args: QuantArgs) -> int:
    """The bits that a code needs as a signed integer, once its zero point is subtracted.

    GGML's types with an offset are not used, since they would round that offset to float16.
    """
    if args.grid is MXFP6 or not args.symmetric:
        return args.num_bits + 1
    return args.num_bits


def _why_no_type(scheme: Scheme, columns: int, g_idx: Tensor | None) -> str | None:
    """The reason why no GGML type holds a layer exactly, or None if one does."""
    args = scheme.weights
    own = _own_type(args)
    block = BLOCK_TYPES[own].columns if own else BLOCK_COLUMNS
    group = args.tile(1, columns)[1]
    if args.grid in (E4M3, MXFP8):
        return (
            "the gguf package cannot write llama.cpp's 8-bit floats, which also have just one scale for a whole tensor"
        )
    if args.grid.name in WIDE_GRIDS:
        return "it was widened when a GGUF file was loaded"
    if _signed_bits(args) > 8:
        return "8-bit codes have no zero point"
    if scheme.has_channel_scale:
        return "llama.cpp does not scale a layer's inputs"
    if columns % block:
        return f"its {columns} columns are no multiple of {block}"
    if group % BLOCK_COLUMNS and group < columns and not own:
        return f"{BLOCK_COLUMNS} columns share a scale there, and {group} do here"
    if args.actorder == "group" and (g_idx is None or g_idx.reshape(-1, BLOCK_COLUMNS).diff().any()):
        return "act-order has scattered the columns of its groups"
    return None


def pack(kind: str, scheme: Scheme, tensors: Mapping[str, Tensor], columns: int) -> tuple[Tensor, float]:
    """Repack a layer's stored tensors as blocks: uint8 `[N, row bytes]`, and the relative L2 change of the weight.

    Only the rounding of scales to float16 can change the weight. NVFP4's global scale is not among the blocks.
    """
    if _own_type(scheme.weights):
        return BLOCK_TYPES[kind].to_blocks(_unsigned_scales(tensors) if kind == "NVFP4" else tensors, columns), 0.0
    weight = decode(scheme, tensors, columns)
    rows = len(weight.codes)
    steps = _FP6_STEPS if scheme.weights.grid is MXFP6 else 1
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
    wide = BLOCK_TYPES[kind].scheme
    widened = encode(wide, QuantizedWeight(wide.weights, codes.flatten(1), half[..., 0]), torch.float16)
    return BLOCK_TYPES[kind].to_blocks(widened, columns), float(change)


def _unsigned_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An NVFP4 layer's tensors with the signs of its scales moved to its codes, since llama.cpp reads them unsigned."""
    scales = tensors["weight_scale"].view(torch.uint8)
    signs = (scales >> 7).repeat_interleave(8, 1) * 0x88
    return {"weight_packed": tensors["weight_packed"] ^ signs, "weight_scale": scales & 127}
