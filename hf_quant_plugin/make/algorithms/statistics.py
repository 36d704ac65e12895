"""Input statistics for layers that share an input, and the Hessian's Cholesky factor."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from hf_quant_plugin.utils.ranks import Ranks

Statistic = Literal["channels", "hessian", "sample"]
#: Larger inputs would overflow float32 sums of squares.
_LARGEST = 1e15
#: A pivot below this share of its diagonal entry is rounding noise, and would blow the updates up.
_LEAST_PIVOT = 1e-5


def add_gram(total: Tensor, x: Tensor) -> None:
    """Add `xᵀx` to the lower triangle of `total`, in about half of the full product's time. See `mirror`."""
    panel = max(192, x.shape[1] // 16)
    for start in range(0, x.shape[1], panel):
        stop = start + panel
        total[start:stop, :stop].addmm_(x[:, start:stop].T, x[:, :stop])


def mirror(lower: Tensor) -> Tensor:
    """Complete a symmetric matrix from its lower triangle, in place."""
    lower.tril_()
    for start in range(0, len(lower), 512):
        rows = slice(start, start + 512)
        lower[rows, start:] += lower[start:, rows].T.triu(1)
    return lower


def typical_power(power: Tensor) -> Tensor:
    """The median over live channels, since the mean belongs to a few huge ones."""
    return power[power > 0].median().nan_to_num(1.0)


def shrinkage(power: Tensor, tokens: int) -> Tensor:
    """The ridge that keeps a Hessian with the diagonal `power` from overfitting its tokens."""
    return 0.12 * power + (0.3 + 6 * len(power) / tokens) * typical_power(power)


@dataclass
class HessianFactor:
    """A damped Hessian and its Cholesky factor, both in `order`. Layers with the same input share it."""

    order: Tensor  # [K]; the last column is quantized first
    hessian: Tensor
    lower: Tensor
    damping: float  # more than was asked for if the Hessian was singular

    @classmethod
    def factor(cls, hessian: Tensor, damping: float, by_activation: bool, ridge: Tensor | float = 0.0) -> Self:
        """`hessian` must be finite. Its diagonal gains `ridge`, and `damping` times its mean."""
        diagonal = hessian.diagonal()
        order = diagonal.argsort(descending=True, stable=True) if by_activation else torch.arange(len(hessian))
        order = order.flip(0).to(hessian.device)
        mean = diagonal.mean().item() or 1.0
        damped = hessian[order[:, None], order]
        # A dead channel is coupled to no other, so any positive entry makes it round to nearest.
        undamped = torch.where(diagonal + ridge > 0, diagonal + ridge, mean * 0.01)[order]
        while True:
            damped.diagonal().copy_(undamped + damping * mean)
            lower, failed = torch.linalg.cholesky_ex(damped)
            if not failed and (lower.diagonal().square() > _LEAST_PIVOT * damped.diagonal()).all():
                return cls(order, damped, lower, damping)
            damping = max(10 * damping, 0.01)

    def pivots(self) -> Tensor:
        """`[K]`, in the columns' own order: what an error costs once the later columns have absorbed what they can."""
        return self.lower.diagonal().square()[self.order.argsort()]


def output_energy(weight: Tensor, hessian: Tensor) -> Tensor:
    """`|X Wᵀ|²` for `hessian = XᵀX`."""
    return (weight @ hessian).mul_(weight).sum()


def usable_tokens(x: Tensor) -> Tensor | None:
    """A mask of the `[tokens, K]` rows that are finite and can be squared, or None if all are."""
    low, high = torch.aminmax(x) if x.numel() else (0, 0)
    return None if low > -_LARGEST and high < _LARGEST else (x.abs() < _LARGEST).all(1)


class InputStatistics:
    """Sums over the `count` usable tokens of all ranks. `power`, each channel's sum of squares, is always kept.

    "hessian" adds `XᵀX`; "channels" each channel's `low`, `high` and summed `magnitude`; "sample" X itself.
    """

    def __init__(self, width: int, device: torch.device, wanted: Collection[Statistic] = ()) -> None:
        self.count, self.dropped, self._wanted, self._parts = 0, 0, wanted, list[Tensor]()
        self.hessian = torch.zeros((width, width) if "hessian" in wanted else (0, 0), device=device)
        self.power, self.magnitude = torch.zeros(2, width, device=device)
        self.low, self.high = (torch.full((width,), bound, device=device) for bound in (torch.inf, -torch.inf))
        #: The min-max range for a static input scale.
        self.input_range: tuple[float, float] | None = None
        #: For each weight, `[2, N, K]`: Realign's drift D, summed over each half of the tokens.
        self.drifts: list[Tensor] | None = None
        self.singular = self.overflows_float16 = False

    def add(self, x: Tensor) -> None:
        if (usable := usable_tokens(x)) is not None:
            self.dropped += len(x) - int(usable.sum())
            x = x[usable]
        if not len(x):
            return
        self.count += len(x)
        if len(self.hessian):
            add_gram(self.hessian, x)
        else:
            self.power += x.square().sum(0)
        if "channels" in self._wanted:
            self.magnitude += x.abs().sum(0)
            self.low, self.high = torch.minimum(self.low, x.amin(0)), torch.maximum(self.high, x.amax(0))
        if "sample" in self._wanted:
            self._parts.append(x.clone())

    def reduce(self, ranks: Ranks) -> None:
        """Call once, after the last `add`."""
        self.count, self.dropped = ranks.sum_(torch.tensor([self.count, self.dropped])).tolist()
        if not self.count:
            return
        total = ranks.sum_(self.hessian if len(self.hessian) else self.power)
        self.power = mirror(total).diagonal().clone() if len(self.hessian) else total
        if "channels" in self._wanted:
            self.magnitude, self.high = ranks.sum_(self.magnitude), ranks.max_(self.high)
            self.low = -ranks.max_(-self.low)
        if "sample" in self._wanted:
            self.sample, self._parts = torch.cat([x for parts in ranks.gather(self._parts) for x in parts]), []

    def factor(self, damping: float, by_activation: bool, ridge: Tensor | float = 0.0) -> HessianFactor:
        """Factor the Hessian, and note for the report if it is singular."""
        result = HessianFactor.factor(self.hessian, damping, by_activation, ridge)
        self.singular = result.damping > damping or self.count < len(self.power) or not self.power.all()
        return result
