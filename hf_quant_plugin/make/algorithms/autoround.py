"""AutoRound (Cheng et al., arXiv 2309.05516): tune a block's rounding and clipping by signed gradient descent.

The quantized weight is `s (clip(round(W / s + z + V)) - z)`. The paper's `V` is an offset for each value of the
`[N, K]` weight W. The paper tunes the clipping by factors alpha and beta on each group's maximum and minimum. Here each
tile has a factor on its scale `s` and a shift of its zero point `z` instead. The loss is the squared error between the
quantized block's output and the dense model's.
"""

import itertools
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.modifier import Block, Cost, Layers, Needs, Quantizer
from hf_quant_plugin.make.algorithms.observers import GridRule, fit_scales, observe, observer_search, round_to_nearest
from hf_quant_plugin.make.algorithms.trainable import TrainableWeight

_MAX_SCALE_RATE = 0.02


class AutoRound(Quantizer):
    """The AutoRound modifier: round to nearest, then tune each block for `iters` steps of `batch_size` rows."""

    name = "AutoRoundModifier"
    iters: int = Field(200, ge=0, le=1_000_000)
    batch_size: int = Field(8, ge=1, le=1_000_000)
    lr: float | None = Field(None, gt=0, le=1)
    #: Whether tuning starts from the scheme's observer, min-max by default, and not from a search for each scale.
    disable_opt_rtn: bool = False
    enable_torch_compile: bool | None = None
    device_ids: str | None = None

    @property
    def needs(self) -> Needs:
        """What AutoRound needs from calibration: block scope, and channel statistics to search for its first scales."""
        return Needs(
            scope="block" if self.iters else "layer",
            statistics=() if self.disable_opt_rtn else {"channels"},
            quantized_inputs=True,
            weight_headroom=1.0 if self.disable_opt_rtn else 1.8,
            input_headroom=2.0,
        )

    def notes(self) -> list[str]:
        """The report's notes on llm-compressor's settings that have no effect here."""
        notes = []
        if self.enable_torch_compile:
            notes.append("enable_torch_compile has no effect; nothing is compiled.")
        if self.device_ids is not None:
            notes.append("device_ids has no effect; use --device, or several ranks.")
        return notes

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The weights rounded to nearest, which is where tuning starts."""
        importance = layers.statistics.power if layers.statistics.count else None
        results = []
        for weight, rule in zip(layers.weights, layers.rules, strict=True):
            if self.disable_opt_rtn or observer_search(rule.args):
                scales = observe(weight, rule, importance)
            else:
                scales = fit_scales(weight, rule, importance)
            results.append(round_to_nearest(weight, rule, scales=scales))
        return results

    def tune(self, block: Block) -> list[QuantizedWeight]:
        """The block's weights after `iters` steps of signed gradient descent, at a rate that falls linearly to 0."""
        parts = zip(block.weights, block.start, block.rules, strict=True)
        layers = [_TunedRounding(dense, start, rule, self._initial_rate(rule)) for dense, start, rule in parts]
        generator = torch.Generator().manual_seed(block.seed)
        rows = itertools.chain.from_iterable(block.shuffled(block.rows, generator) for _ in itertools.count())
        for step in range(self.iters):
            values = [layer.values() for layer in layers]
            gradients = block.gradients(values, list(itertools.islice(rows, min(self.batch_size, len(block.rows)))))
            for layer in layers:
                layer.step(values.pop(0), gradients.pop(0), 1 - step / self.iters)
        return [layer.quantized() for layer in layers]

    def _initial_rate(self, rule: GridRule) -> float:
        """The learning rate of the first step. The default is llm-compressor's."""
        if self.lr is not None:
            return self.lr
        if self.iters >= 1000 and rule.args.num_bits <= 3:
            return 2 / self.iters
        return 1 / self.iters

    def cost(self, rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        """The estimated cost of rounding one layer to nearest, with the search for its scales."""
        search_elements = 0.0 if self.disable_opt_rtn else 100.0 * rows * columns
        return Cost(4 * 6 * rows * columns, elements=search_elements)

    def tuning_cost(self, weights: int, active: float, rows: int, length: float) -> Cost:
        """The estimated cost of `iters` forward and backward passes through one block."""
        flops = 6.0 * active * self.iters * min(self.batch_size, rows) * length
        return Cost(4 * 5 * weights, flops, 14.0 * weights * self.iters)


class _TunedRounding(TrainableWeight):
    """One layer's AutoRound parameters: an offset per weight, and a scale factor and a zero point shift per tile."""

    offset: Tensor

    def __init__(self, dense: Tensor, start: QuantizedWeight, rule: GridRule, rate: float) -> None:
        super().__init__(dense, start)
        self.rule = rule
        self.rate = rate
        self.offset = torch.zeros_like(self.weight)
        # Moving a scale undoes the rounding learnt so far: the more so, the finer the grid. Floats gain little by it.
        share = min(4.0 ** (4 - self.args.num_bits), 1.0) if self.grid.is_uniform else 0.1
        self.scale_rate = share * min(rate, _MAX_SCALE_RATE)
        self.factor = torch.ones_like(self.scale)
        self.shift = torch.zeros_like(self.scale)
        #: Where codes are unevenly spaced, an offset moves in units of the spacing around it.
        self.spacing = self.grid.spacing(self.unrounded())

    def step(self, values: Tensor, gradient: Tensor, decay: float) -> None:
        """Move each parameter against the sign of its gradient, by its learning rate times `decay`.

        `gradient` is the loss's `[N, K]` gradient at the fake-quantized weight `values`.
        """
        weight_gradient, scale_gradient, zero_point_gradient = self.backward(values, gradient)
        direction = weight_gradient.sign_()
        if self.grid.has_signed_scales:
            direction.mul_(self.scale.sign())
        self.offset.sub_(direction if self.spacing is None else direction.mul_(self.spacing), alpha=self.rate * decay)
        if self.grid.has_signed_scales:
            return  # these scales were chosen among few, and the next one would undo the rounding learnt so far
        self.factor.sub_(scale_gradient.sign_(), alpha=self.scale_rate * decay).clamp_(0.25, 2.0)
        wanted = self.start.scale[..., None] * self.factor
        self.scale = self.grid.storable_scale(wanted, self.rule.dtype, self.start.global_scale)
        if zero_point_gradient is not None and self.start.zero_point is not None:
            self.shift.sub_(zero_point_gradient.sign_(), alpha=4 * self.scale_rate * decay)
            shifted = self.start.zero_point[..., None] + self.shift
            self.zero_point = shifted.round_().clamp_(*self.grid.code_range)
