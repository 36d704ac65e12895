"""Integer and float grids: scales and zero points from a range, and round-to-nearest.

A value is `(code - zero_point) * scale`, and all three are float32 here. A scale is always one
that the format can store, so weights are quantized with the very scale that a reader will see.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from hf_quant_plugin.formats.scheme import QuantArgs

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
FP4_MAX = 6.0
#: The float grids E2M1, E2M3 and E4M3 by width: the largest value, the smallest normal one, and the mantissa's bits.
_FLOAT_GRIDS = {4: (FP4_MAX, 1.0, 1), 6: (7.5, 1.0, 3), 8: (FP8_MAX, 2.0**-6, 3)}


def code_range(args: QuantArgs) -> tuple[float, float]:
    """The lowest and the highest code of a grid."""
    if args.type == "int":
        return -(2.0 ** (args.num_bits - 1)), 2.0 ** (args.num_bits - 1) - 1
    top = _FLOAT_GRIDS[args.num_bits][0]
    return -top, top


def rounding_constants(args: QuantArgs) -> tuple[float, ...]:
    """The constants with which compiled code rounds to a grid.

    They are the lowest code, the highest, the power of two up to which codes are evenly spaced, and a factor. Adding
    that factor times a value's power of two pushes out the bits that the grid lacks.
    """
    first_power, bits = (256.0, 8) if args.type == "int" else _FLOAT_GRIDS[args.num_bits][1:]
    return *code_range(args), first_power, 1.5 * 2 ** (23 - bits)


def round_to_grid(x: Tensor, args: QuantArgs) -> Tensor:
    """The nearest code of the grid to each value of `x`. Ties go to the even code."""
    x = x.clamp(*code_range(args))
    if args.type == "int":
        return x.round_()
    if args.num_bits == 8:
        return x.to(FP8).to(x.dtype)
    # The spacing is a fixed share of the value's power of two, and stays the same among the subnormal values.
    _, smallest_normal, mantissa = _FLOAT_GRIDS[args.num_bits]
    power = (x.float().view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=smallest_normal).mul_(2.0**-mantissa).to(x.dtype)
    return x.div_(spacing).round_().mul_(spacing)


def global_scale_for(absmax: Tensor) -> Tensor:
    """NVFP4's global scale for a tensor with this largest magnitude, as float32 `[1]`.

    It maps the largest group scale to the top of FP8, and divides the stored group scales again on reading.
    """
    scale = (FP8_MAX * FP4_MAX / absmax.float()).reshape(1)
    return torch.where(scale.isfinite(), scale, 1.0)


def storable_scale(scale: Tensor, args: QuantArgs, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
    """The nearest positive scale that the format can store. `dtype` is that of scales outside MX and NVFP4."""
    if args.is_mx:
        return torch.exp2(scale.log2().round().clamp(-127, 127))
    if args.is_nvfp4:
        assert global_scale is not None
        stored = (scale * global_scale).clamp(max=FP8_MAX).to(FP8).float()
        return stored.masked_fill(stored == 0, 0.125) / global_scale
    dtype = torch.float32 if dtype == torch.float64 else dtype  # Scales are computed and applied in float32.
    stored = scale.clamp(max=torch.finfo(dtype).max).to(dtype).float()
    # A scale that underflows in float16 becomes its smallest; only an empty range gets the customary epsilon.
    stored = stored.clamp(min=2.0**-24 if dtype == torch.float16 else torch.finfo(torch.float32).tiny)
    return stored.masked_fill(scale == 0, torch.finfo(dtype).eps)


def scale_and_zero_point(
    low: Tensor, high: Tensor, args: QuantArgs, dtype: torch.dtype = torch.float32, global_scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """The min-max scale and zero point (None if symmetric) for values in `[low, high]`, widened to hold 0."""
    low, high = low.float().clamp(max=0), high.float().clamp(min=0)
    bottom, top = code_range(args)
    if not args.symmetric:
        scale = storable_scale(_divide(high - low, top - bottom), args, dtype)
        return scale, (bottom - low / scale).clamp(bottom, top).round()
    absmax = torch.maximum(-low, high)
    if args.is_mx:
        # Adding a quarter to the mantissa carries into the exponent from 1.75 upward. MXFP6 adds a sixteenth.
        exponent = ((absmax.view(torch.int32) & 0x7FFFFFFF) + (0x80000 if args.is_mxfp6 else 0x200000)) >> 23
        top_exponent = 8 if args.is_mxfp8 else 2
        return torch.exp2((exponent - top_exponent).clamp(0, 254).float() - 127), None
    return storable_scale(_divide(absmax, (top - bottom) / 2), args, dtype, global_scale), None


def _divide(x: Tensor, divisor: float) -> Tensor:
    """`x / divisor`, as a true division on every device.

    Given a plain number, CUDA multiplies by its reciprocal. The last bit matters, since a range's end lands on a tie.
    """
    return x / (divisor if x.is_cpu else x.new_full((), divisor))


def to_codes(x: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs) -> Tensor:
    """The codes that round-to-nearest gives the values `x`, with this scale and zero point."""
    return round_to_grid(x / scale if zero_point is None else x / scale + zero_point, args)


def from_codes(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    """The values that codes stand for: `(codes - zero_point) * scale`."""
    return (codes if zero_point is None else codes - zero_point) * scale


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs) -> Tensor:
    """The nearest values to `x` that the grid can express: `x` quantized and dequantized again."""
    return from_codes(to_codes(x, scale, zero_point, args), scale, zero_point)


def fake_quantize_activations(
    x: Tensor, args: QuantArgs, tensors: Mapping[str, Tensor], prefix: str = "input"
) -> Tensor:
    """Quantize and dequantize `[..., K]` activations, in float32.

    `tensors` holds what the checkpoint stores: `<prefix>_scale`, `<prefix>_zero_point`, `<prefix>_global_scale`.
    """
    x = x.float()
    if not args.dynamic:
        zero_point = None if args.symmetric else tensors[f"{prefix}_zero_point"].float()
        return fake_quantize(x, tensors[f"{prefix}_scale"].float(), zero_point, args)
    if x.numel() == 0:
        return x
    columns = x.shape[-1]
    width = args.group_size or columns
    groups = (torch.nn.functional.pad(x, (0, -columns % width)) if columns % width else x).unflatten(-1, (-1, width))
    if args.strategy == "tensor":
        low, high = groups.min(), groups.max()
    else:
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale, zero_point = scale_and_zero_point(low, high, args, global_scale=tensors.get(f"{prefix}_global_scale"))
    return fake_quantize(groups, scale, zero_point, args).flatten(-2)[..., :columns]
