"""Integer, FP8 and FP4 grids: scales and zero points from a range, and round-to-nearest.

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


def code_range(args: QuantArgs) -> tuple[float, float]:
    """The lowest and the highest code."""
    if args.type == "int":
        return -(2.0 ** (args.num_bits - 1)), 2.0 ** (args.num_bits - 1) - 1
    top = FP4_MAX if args.is_fp4 else FP8_MAX
    return -top, top


def rounding_constants(args: QuantArgs) -> tuple[float, ...]:
    """For compiled code: the range, the power of two up to which codes are evenly spaced, and a magic factor.

    Adding that factor times a value's power of two pushes out the bits that the grid lacks.
    """
    first_power, bits = (256.0, 8) if args.type == "int" else (1.0, 1) if args.is_fp4 else (2.0**-6, 3)
    return *code_range(args), first_power, 1.5 * 2 ** (23 - bits)


def round_to_grid(x: Tensor, args: QuantArgs) -> Tensor:
    """The nearest code; ties go to the even one."""
    x = x.clamp(*code_range(args))
    if args.type == "int":
        return x.round_()
    if not args.is_fp4:
        return x.to(FP8).to(x.dtype)
    # The spacing of E2M1 is half of the value's power of two, and at least 0.5.
    power = (x.float().view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power.clamp(min=1.0).mul_(0.5).to(x.dtype)
    return x.div_(spacing).round_().mul_(spacing)


def global_scale_for(absmax: Tensor) -> Tensor:
    """NVFP4's float32 `[1]` divisor, which maps the largest group scale to the top of FP8."""
    scale = (FP8_MAX * FP4_MAX / absmax.float()).reshape(1)
    return torch.where(scale.isfinite(), scale, 1.0)


def storable_scale(scale: Tensor, args: QuantArgs, dtype: torch.dtype, global_scale: Tensor | None = None) -> Tensor:
    """The nearest positive scale that the format can hold; `dtype` is that of ordinary scales."""
    if args.is_mx:
        return torch.exp2(scale.log2().round().clamp(-127, 127))
    if args.is_nvfp4:
        assert global_scale is not None
        stored = (scale * global_scale).clamp(max=FP8_MAX).to(FP8).float()
        return stored.masked_fill(stored == 0, 0.125) / global_scale
    dtype = torch.float32 if dtype == torch.float64 else dtype  # scales are computed and applied in float32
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
        scale = storable_scale(_over(high - low, top - bottom), args, dtype)
        return scale, (bottom - low / scale).clamp(bottom, top).round()
    absmax = torch.maximum(-low, high)
    if args.is_mx:
        # Adding a quarter to the mantissa carries into the exponent from 1.75 upward.
        exponent = ((absmax.view(torch.int32) & 0x7FFFFFFF) + 0x200000) >> 23
        top_exponent = 2 if args.is_fp4 else 8
        return torch.exp2((exponent - top_exponent).clamp(0, 254).float() - 127), None
    return storable_scale(_over(absmax, (top - bottom) / 2), args, dtype, global_scale), None


def _over(x: Tensor, divisor: float) -> Tensor:
    """CUDA multiplies by a plain number's reciprocal. The last bit matters, since a range's end lands on a tie."""
    return x / (divisor if x.is_cpu else x.new_full((), divisor))


def to_codes(x: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs) -> Tensor:
    return round_to_grid(x / scale if zero_point is None else x / scale + zero_point, args)


def from_codes(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return (codes if zero_point is None else codes - zero_point) * scale


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, args: QuantArgs) -> Tensor:
    """`x` moved to the nearest value that the grid can express."""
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
