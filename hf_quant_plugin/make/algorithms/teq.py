"""TEQ (Cheng et al., arXiv 2310.10944): train one smooth scale per input channel, with the weights frozen.

For a `[N, K]` weight W and the paper's `[K]` scale `s`, a layer computes `(x / s) Q(W s)ᵀ`, where Q rounds to nearest.
Rounding has no useful derivative, so gradients pass straight through it. The scales of all layers are trained together,
with the KL divergence from the dense model as the loss.
"""

from dataclasses import replace
from typing import Any, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from hf_quant_plugin.formats.grids import global_scale_for
from hf_quant_plugin.make.algorithms.equalize import BALANCING, balance
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Cost, DistillationLoss, Needs
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest, tiles
from hf_quant_plugin.make.algorithms.rtn import Rtn
from hf_quant_plugin.make.algorithms.settings import Mappings
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.ranks import Ranks


class Teq(Rtn):
    """The TEQ modifier: train the smooth scales with Adam for `steps` steps, then round to nearest."""

    name = "TEQModifier"
    #: Whether scales are folded into earlier layers. If not, each layer that `mappings` omits stores its own.
    folding: bool = True
    mappings: Mappings = None
    steps: int = Field(48, ge=1, le=1_000_000)
    learning_rate: float = Field(0.02, gt=0, le=1)

    @model_validator(mode="after")
    def _check_unfolded(self) -> Self:
        schemes = [group.scheme for group in self.config_groups.values()]
        if not self.folding and any(s.weights.type != "int" or s.input_activations for s in schemes):
            raise ValueError("folding: false is for integer weights without input_activations; set folding: true")
        return self

    @property
    def needs(self) -> Needs:
        """What TEQ needs from calibration: model scope, and a sample of the inputs to find its first scales."""
        return Needs(scope="model", smoothing=replace(BALANCING, mappings=self.mappings, folded=self.folding))

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` smooth scale from which training starts, found by balancing.

        The paper starts from ones and takes 1,000 steps. From this start, a few dozen are enough.
        """
        return balance(layers, compensated=False)

    def train(self, log_scales: list[Tensor], loss: DistillationLoss, ranks: Ranks, progress: Progress) -> list[float]:
        """Optimize the logarithms of the smooth scales in place with Adam, and return each step's loss."""
        losses = []
        optimizer = torch.optim.Adam(log_scales, self.learning_rate, betas=(0.9, 0.9))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, self.steps)
        with progress.stage("Training TEQ", self.steps) as advance:
            for step in range(self.steps):
                value = loss(step, SmoothedQuantization.apply)
                grads = torch.autograd.grad(value, log_scales, materialize_grads=True)
                flat = ranks.sum_(torch.cat(grads).nan_to_num(0.0, 0.0, 0.0))
                for log_scale, grad in zip(log_scales, flat.split(list(map(len, log_scales))), strict=True):
                    log_scale.grad = grad
                optimizer.step()
                schedule.step()
                losses.append(ranks.sum_(value.detach().nan_to_num()).item() / ranks.size)
                advance(1)
        return losses

    def smoothing_cost(self, active: float, total: int, width: int, tokens: int) -> Cost:
        """The estimated cost of `steps` training steps of 512 tokens through the whole model."""
        return Cost(flops=8.0 * active * 512 * self.steps, elements=20.0 * total * self.steps)


class SmoothedQuantization(torch.autograd.Function):
    """The fake-quantized weight `Q(W s) / s`, as a differentiable function of `log s`.

    That weight is `W + scale · r / s`, where r is what rounding adds to the codes. The straight-through estimator holds
    r constant, which leaves the gradient two paths: the division by s, and the scale, which follows the tile's
    extremes. Only the quantization error is kept for the backward pass, in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, log_scale: Tensor, weight: Tensor, rule: GridRule) -> Tensor:
        """The `[N, K]` weight `Q(W s) / s`, for the `[K]` logarithm of s."""
        smooth_scale = log_scale.exp()
        scaled = weight * smooth_scale
        if rule.args.grid.has_global_scale:
            rule = replace(rule, global_scale=global_scale_for(scaled.abs().max()))
        quantized = round_to_nearest(scaled, rule).dequantize().div_(smooth_scale)
        tiled = tiles(scaled, rule.args)
        extremes = [tiled.abs().max(-1)] if rule.args.symmetric else [tiled.max(-1), tiled.neg().max(-1)]
        reach = torch.stack([extreme.values.clamp(min=0) for extreme in extremes])
        width = rule.args.tile(*weight.shape)[1]
        first_columns = torch.arange(tiled.shape[1], device=weight.device) * width
        columns = torch.stack([extreme.indices % width + first_columns for extreme in extremes])
        ctx.args = rule.args
        ctx.save_for_backward((quantized - weight).bfloat16(), reach / reach.sum(0).clamp(min=1e-30), columns)
        return quantized

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """The `[K]` gradient of `log s`, from the `[N, K]` gradient of the fake-quantized weight."""
        error, shares, columns = ctx.saved_tensors
        effect = grad * error
        through_scale = tiles(effect, ctx.args).sum(-1) * shares
        columns = columns.clamp(max=grad.shape[1] - 1)  # an all-zero ragged tile may point into its padding
        return effect.sum(0).neg_().index_add_(0, columns.flatten(), through_scale.flatten()), None, None
