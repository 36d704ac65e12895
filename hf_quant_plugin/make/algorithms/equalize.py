"""Balancing: find the `[K]` smooth scale `s` with the least quantization noise from weights and inputs together.

A layer computes `Q(X / s) Q(W s)ᵀ`, and so has two sides with noise: its weights and its inputs. A group's scale
follows its largest value `v`, and the noise of each member `k` is that scale times what an error in its column costs.
So a side's noise is `Σ_groups max(v² t) · Σ_k cost_k / t_k`, with `t = s²` for weights and `t = 1 / s²` for inputs.
With a soft maximum, setting the derivative to zero gives a fixed point that a few iterations soft_maximum.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from hf_quant_plugin.formats.activations import fake_quantize_activations
from hf_quant_plugin.formats.grids import NVFP4, global_scale_for
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.modifier import BalanceLayers, Smoothing
from hf_quant_plugin.make.algorithms.statistics import HessianFactor, add_gram, mirror, typical_power
from hf_quant_plugin.utils.ranks import Ranks

#: Balancing needs only the size of each channel, which few tokens show.
BALANCING = Smoothing({"sample"}, max_tokens=2048)
#: The soft maximum is the 8-norm of the squares.
_NORM = 8
_ITERATIONS = 10
#: The noise is estimated on at most about this many rows of the weights, and this many tokens of the inputs.
_ROWS, _TOKENS = 4096, 512
#: The factors that `_try_factors` tries on an entry of `t`.
_FACTORS = (1, 4, 2, 1 / 2, 1 / 4, 1 / 9, 1 / 25)
#: The factors are tried for this many channels of each group.
_TRIED_CHANNELS = 3
#: The factors are scored on about this many rows of the weights.
_TRIED_ROWS = 256


@dataclass
class _Side:
    """One source of quantization noise in a layer: its weights or its inputs."""

    #: The `[rows, K]` squared values.
    squares: Tensor
    #: The `[K]` cost of an error in each column, for one row.
    cost: Tensor
    #: The group size.
    width: int

    def slopes(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The two `[K]` parts of the noise's derivative by `log t`, both positive.

        The first is how fast the noise rises through the groups' scales. The second is how fast it falls through each
        column's own cost.
        """
        columns = len(t)

        def grouped(values: Tensor) -> Tensor:
            return pad(values, (0, -columns % self.width)).unflatten(-1, (-1, self.width))

        values, costs = grouped(self.squares * t), grouped(self.cost / t)
        top = values.amax(-1, keepdim=True).clamp(min=1e-30)
        shares = values.div_(top).clamp_(min=1e-3).square_().square_().square_()
        total = shares.sum(-1, keepdim=True).clamp(min=1)
        soft_maximum = top * total ** (1 / _NORM)
        rising = shares.mul_(soft_maximum / total).sum(0) * costs.sum(-1, keepdim=True)
        return rising.flatten()[:columns], (soft_maximum.sum(0) * costs).flatten()[:columns]


def gains_much(weights: QuantArgs, inputs: QuantArgs | None) -> bool:
    """Whether balancing helps this scheme much: its weights have under 4 bits, or its inputs are integers or FP4.

    Only then is it worth folding scales, which makes a model's adapters wrong in readers that do not rescale them.
    """
    return weights.num_bits < 4 or (inputs is not None and inputs.grid.noise_variance > 0)


def clip_tokens(sample: Tensor) -> Tensor:
    """The `[tokens, K]` sample with each token scaled down to at most three times the median norm.

    A few tokens are thousands of times larger than the rest, and would otherwise decide alone.
    """
    norms = sample.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return sample * (3 * norms.median() / norms).clamp(max=1)


def sample_pivots(sample: Tensor, ridge: Tensor, ranks: Ranks) -> Tensor:
    """The `[K]` Cholesky pivots of a `[tokens, K]` sample's Hessian, with `ridge` added to its diagonal.

    All ranks must pass the same sample, of which each sums a share.
    """
    hessian = sample.new_zeros(len(ridge), len(ridge))
    add_gram(hessian, sample[ranks.rank :: ranks.size].contiguous())
    return HessianFactor.factor(mirror(ranks.sum_(hessian)), 0.0, True, ridge).pivots()


def balance(layers: BalanceLayers, compensated: bool) -> Tensor:
    """The `[K]` smooth scale with the least quantization noise in these layers. Its geometric mean is 1.

    `compensated` says that GPTQ will follow, so that a column costs only what the other columns cannot absorb.
    """
    weights = layers.weights
    args, inputs = layers.rules[0].args, layers.input_activations
    sample = layers.statistics.sample
    # Each rank takes a share of the rows and tokens.
    share = slice(layers.ranks.rank, None, layers.ranks.size)
    width = sample.shape[1]
    t = sample.new_ones(width)
    has_noise = args.grid.noise_variance > 0 or (inputs is not None and inputs.grid.noise_variance > 0)
    if not has_noise or not sample.any():
        return t
    clipped = clip_tokens(sample)
    # Each layer counts by its relative error.
    stride = -(-sum(map(len, weights)) // _ROWS)
    squares = torch.cat([w[::stride].square() / w.square().mean().clamp(min=1e-30) for w in weights])
    power = clipped.square().sum(0)
    ridge = 0.05 * power + 0.3 * typical_power(power)
    cost = sample_pivots(clipped, ridge, layers.ranks) if compensated else power + ridge
    sides = [_Side(squares[share], args.grid.noise_variance * cost, args.tile(*squares.shape)[1])]
    if inputs is not None:
        per_tensor = inputs.strategy == "tensor"
        tokens = sample.abs().amax(0, keepdim=True) if per_tensor else clipped[:: -(-len(clipped) // _TOKENS)]
        input_cost = squares.sum(0) * len(sample) / len(tokens)
        # Small FP4 inputs round to zero, which no scale changes.
        noise = inputs.grid.noise_variance / (1 if inputs.grid.is_uniform else 2)
        sides.append(_Side(tokens[share].square(), noise * input_cost, inputs.group_size or width))
    for _ in range(_ITERATIONS):
        rising, falling = sides[0].slopes(t)
        for side in sides[1:]:
            falling_too, rising_too = side.slopes(1 / t)
            rising, falling = rising + rising_too, falling + falling_too
        rising, falling = layers.ranks.sum_(torch.stack([rising, falling]))
        ratio = (falling / rising).nan_to_num(1.0).clamp(0.05, 20)
        t = t * layers.tie(ratio) ** (1 / (_NORM + 1))
    if inputs is not None and inputs.grid is NVFP4 and sides[0].width == sides[1].width and not width % sides[0].width:
        # Single channels can be tried only if no two columns are tied to one scale.
        distinct = torch.linspace(1, 2, width, device=t.device)
        if torch.allclose(layers.tie(distinct), distinct):
            t = _try_factors(t, sides[0], replace(sides[1], cost=input_cost), inputs, layers.ranks)
    return (t / t.log().mean().exp()).sqrt()


def _try_factors(t: Tensor, weights: _Side, tokens: _Side, inputs: QuantArgs, ranks: Ranks) -> Tensor:
    """The `[K]` squared smooth scale `t`, refined on the real quantization of NVFP4 inputs, in all groups at once.

    A group's largest input is stored almost exactly, and the rest with an error of a tenth. So it can pay to make a
    costly channel the largest, which the soft maximum cannot see.
    """
    groups = (-1, weights.width)
    stride = max(len(weights.squares) // _TRIED_ROWS, 1)
    rows = weights.squares[::stride].unflatten(1, groups)
    sizes = tokens.squares.sqrt().unflatten(1, groups)
    # The search for scales and GPTQ remove more than half of the weights' noise.
    weight_cost = 0.4 * stride * weights.cost.view(groups)
    input_cost = tokens.cost.view(groups)
    t = t.view(groups)
    peak = (sizes / t.sqrt()).max() if len(sizes) else t.new_ones(())
    stored = {"input_global_scale": global_scale_for(peak / min(_FACTORS) ** 0.5)}

    def noise(t: Tensor) -> Tensor:
        scaled = sizes * t.rsqrt()
        error = fake_quantize_activations(scaled, inputs, stored).sub_(scaled).square_().sum(0)
        return (error * t * input_cost).sum(1) + (rows * t).amax(2).sum(0) * (weight_cost / t).sum(1)

    costs = input_cost * ranks.sum_(tokens.squares.sum(0)).view(groups)
    for channel in costs.argsort(dim=1, descending=True, stable=True).T[:_TRIED_CHANNELS]:
        chosen = one_hot(channel, weights.width)
        trials = torch.stack([t * factor**chosen for factor in _FACTORS])
        best = ranks.sum_(torch.stack([noise(trial) for trial in trials])).argmin(0)
        t = trials[best, torch.arange(len(t), device=t.device)]
    return t.flatten()
