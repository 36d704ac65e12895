"""The presets' smoothing: the balance between inputs and weights with the least rounding noise from both."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from hf_quant_plugin.algorithms.awq import Tie, relative_magnitude, rounding_error
from hf_quant_plugin.algorithms.observers import GridRule
from hf_quant_plugin.formats.grids import global_scale_for, round_activations, step_and_zero
from hf_quant_plugin.formats.scheme import QuantArgs

#: Candidates are scored on about this many rows of each weight.
_ROWS = 192
#: The share of min-max rounding's weight error that Realign leaves; the inputs' error it cannot reduce.
_WEIGHT_SHARE = 0.5


def equalizing_scale(
    weights: Sequence[Tensor], rules: Sequence[GridRule], inputs: QuantArgs | None, sample: Tensor, tie: Tie
) -> Tensor:
    """The `[K]` divisor of the input that `[N, K]` weights share. `sample` is `[tokens, K]`."""
    power = sample.square().mean(0)
    power = power + 0.01 * power.mean()
    size, weight_size = power.sqrt(), relative_magnitude(weights, rules).clamp(min=1e-4)
    sizes = [size] if inputs is None else [size, torch.maximum(sample.abs().amax(0), size)]
    column_energy = torch.stack([weight.square().sum(0) for weight in weights]).sum(0)
    strides = [max(len(weight) // _ROWS, 1) for weight in weights]
    few_tokens = sample[:: max(len(sample) // _ROWS, 1)]

    def noise(scale: Tensor) -> float:
        total = 0.0
        for weight, rule, stride in zip(weights, rules, strides, strict=True):
            error = rounding_error(weight[::stride], scale, rule)
            total += _WEIGHT_SHARE * len(weight) * (error.square_().mean(0) @ power).item()
        if inputs is not None:
            error = _input_error(few_tokens / scale, inputs, sample.abs().amax(0) / scale) * scale
            total += (error.square_().mean(0) @ column_energy).item()
        return total

    exponents = itertools.product(sizes, (0.0, 0.15, 0.3, 0.45, 0.6, 0.75), (0.0, 0.5, 1.0))
    scales = (tie(size**a / weight_size**b) for size, a, b in exponents)
    return min((scale / scale.log().mean().exp() for scale in scales), key=noise)


def _input_error(x: Tensor, args: QuantArgs, absmax: Tensor) -> Tensor:
    peak, tensors = absmax.max().reshape(1), {}
    if args.is_nvfp4:
        tensors["input_global_scale"] = global_scale_for(peak)
    elif not args.dynamic:
        tensors["input_scale"], zero = step_and_zero(-peak, peak, args)
        tensors["input_zero_point"] = torch.zeros_like(peak) if zero is None else zero
    return round_activations(x, args, tensors) - x
