"""TEQ (Cheng et al., arXiv 2310.10944): train one scale per input channel, with the weights frozen.

A layer computes `(x / s) Q(W s)ᵀ`. Rounding has no useful derivative, so it is passed straight through.
"""

from typing import Any

import torch
from torch import Tensor

from hf_quant_plugin.algorithms.observers import GridRule, round_to_nearest, tiles


class _ScaledRounding(torch.autograd.Function):
    """`Q(W s) / s` as a function of `log s`. Only its error is kept for the backward pass, in 16 bits.

    Write it as `W + step · r / s`, where r is what rounding adds, in steps. The straight-through estimator
    holds r constant, which leaves two paths: the division by s, and the step, which follows the tile's extremes.
    """

    @staticmethod
    def forward(ctx: Any, log_scale: Tensor, weight: Tensor, rule: GridRule) -> Tensor:
        scale = log_scale.exp()
        scaled = weight * scale
        rounded = round_to_nearest(scaled, rule).dequantize().div_(scale)
        tiled = tiles(scaled, rule.args)
        extremes = [tiled.abs().max(-1)] if rule.args.symmetric else [tiled.max(-1), tiled.neg().max(-1)]
        reach = torch.stack([extreme.values.clamp(min=0) for extreme in extremes])
        width = rule.args.tile(*weight.shape)[1]
        first_columns = torch.arange(tiled.shape[1], device=weight.device) * width
        columns = torch.stack([extreme.indices % width + first_columns for extreme in extremes])
        ctx.args = rule.args
        ctx.save_for_backward((rounded - weight).bfloat16(), reach / reach.sum(0).clamp(min=1e-30), columns)
        return rounded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        error, shares, columns = ctx.saved_tensors
        effect = grad * error
        through_step = tiles(effect, ctx.args).sum(-1) * shares
        columns = columns.clamp(max=grad.shape[1] - 1)  # an all-zero ragged tile may point into its padding
        return effect.sum(0).neg_().index_add_(0, columns.flatten(), through_step.flatten()), None, None


def scaled_rounding(log_scale: Tensor, weight: Tensor, rule: GridRule) -> Tensor:
    """The `[N, K]` weight that the layer behaves as, differentiable in the `[K]` `log_scale`."""
    return _ScaledRounding.apply(log_scale, weight, rule)
