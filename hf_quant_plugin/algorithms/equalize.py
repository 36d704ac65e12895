"""Balancing: the scale per input channel with the least rounding noise from weights and inputs together.

A group's step follows its largest value, and each member's noise is that step times what its column costs. So a
side's noise is `Σ_groups max(v² t) · Σ_k cost_k / t_k`, with `t = s²` for weights and `t = 1 / s²` for inputs.
With a smooth maximum, setting the derivative to zero gives a fixed point that a few iterations reach.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from hf_quant_plugin.algorithms.awq import Tie
from hf_quant_plugin.algorithms.gptq import Curvature, add_gram, mirror
from hf_quant_plugin.formats.scheme import QuantArgs

#: The smooth maximum is the 4-norm of the squares.
_NORM = 4
_ITERATIONS = 10
_ROWS, _TOKENS = 4096, 512


@dataclass
class _Side:
    squares: Tensor  # [rows, K]
    cost: Tensor  # [K], for one row
    width: int

    def slopes(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """How fast the noise rises with each `log t` through the steps, and falls through the column's own cost."""
        columns = len(t)

        def grouped(values: Tensor) -> Tensor:
            return pad(values, (0, -columns % self.width)).unflatten(-1, (-1, self.width))

        values, burden = grouped(self.squares * t), grouped(self.cost / t)
        top = values.amax(-1, keepdim=True).clamp(min=1e-30)
        shares = values.div_(top).square_().square_()
        total = shares.sum(-1, keepdim=True).clamp(min=1)
        reach = top * total ** (1 / _NORM)
        rising = shares.mul_(reach / total).sum(0) * burden.sum(-1, keepdim=True)
        return rising.flatten()[:columns], (reach.sum(0) * burden).flatten()[:columns]


def _noise(args: QuantArgs) -> float:
    """The variance of rounding, as a share of the square of a group's largest value."""
    if args.type == "int":
        return 1 / (3 * (2**args.num_bits - 1) ** 2)
    return 2e-3 if args.is_fp4 else 0.0  # FP8's error is relative to each value, so no scale changes it


def equalizing_scale(
    weights: Sequence[Tensor],
    args: QuantArgs,
    inputs: QuantArgs | None,
    sample: Tensor,
    tie: Tie,
    compensated: bool,
    share: slice = slice(None),
    total: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Tensor:
    """The `[K]` divisor of the input that `[N, K]` weights share. `sample` is `[tokens, K]`.

    `compensated` says that GPTQ will follow, so that a column costs only what the others cannot absorb.
    Several processes each take a `share` of the rows and tokens, and `total` sums a tensor over them.
    """
    width, norms = sample.shape[1], sample.norm(dim=1, keepdim=True).clamp(min=1e-30)
    t = sample.new_ones(width)
    if not (_noise(args) or (inputs and _noise(inputs))) or not sample.any():
        return t
    # A few tokens are thousands of times larger than the rest, and would decide alone.
    tamed = sample * (3 * norms.median() / norms).clamp(max=1)
    # Each layer counts by its relative error.
    stride = -(-sum(map(len, weights)) // _ROWS)
    squares = torch.cat([w[::stride].square() / w.square().mean().clamp(min=1e-30) for w in weights])
    power = tamed.square().sum(0)
    ridge = 0.1 * (power + power[power > 0].median().nan_to_num(1.0))
    if compensated:
        hessian = tamed.new_zeros(width, width)
        add_gram(hessian, tamed[share].contiguous())
        cost = Curvature.factor(mirror(total(hessian)), 0.0, True, ridge).pivots()
        del hessian
    else:
        cost = power + ridge
    sides = [_Side(squares[share], _noise(args) * cost, args.tile(*squares.shape)[1])]
    if inputs is not None:
        per_tensor = inputs.strategy == "tensor"
        tokens = sample.abs().amax(0, keepdim=True) if per_tensor else tamed[:: -(-len(tamed) // _TOKENS)]
        cost = _noise(inputs) * squares.sum(0) * len(sample) / len(tokens)
        sides.append(_Side(tokens[share].square(), cost, inputs.group_size or width))
    for _ in range(_ITERATIONS):
        rising, falling = sides[0].slopes(t)
        for side in sides[1:]:
            falling_too, rising_too = side.slopes(1 / t)
            rising, falling = rising + rising_too, falling + falling_too
        rising, falling = total(torch.stack([rising, falling]))
        ratio = (falling / rising).nan_to_num(1.0).clamp(0.05, 20)
        t = t * tie(ratio) ** (1 / (_NORM + 1))
    return (t / t.log().mean().exp()).sqrt()
