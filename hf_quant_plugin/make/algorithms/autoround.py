"""AutoRound (Cheng et al., arXiv 2309.05516): tune a block's rounding and clipping by signed gradient descent.

Each weight gets an offset that is added before rounding, and each tile a factor on its scale and a shift of its
zero point. The loss is the squared error between the quantized block's output and the dense model's.
"""

import itertools
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from hf_quant_plugin.formats.grids import code_range, rounding_constants, storable_scale
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.modifier import Block, Cost, Layers, Needs, Quantizer
from hf_quant_plugin.make.algorithms.observers import GridRule, observe, observer_search, round_to_nearest, search_grid
from hf_quant_plugin.make.algorithms.realign import range_factors
from hf_quant_plugin.make.algorithms.trainable import TrainableWeight

_MAX_SCALE_RATE = 0.02


class AutoRound(Quantizer):
    name = "AutoRoundModifier"
    iters: int = Field(200, ge=0, le=1_000_000)
    batch_size: int = Field(8, ge=1, le=1_000_000)
    lr: float | None = Field(None, gt=0, le=1)
    #: Start from the scheme's observer, min-max by default, and not from a search for each scale.
    disable_opt_rtn: bool = False
    enable_torch_compile: bool | None = None
    device_ids: str | None = None

    @property
    def needs(self) -> Needs:
        return Needs(
            scope="block" if self.iters else "layer",
            statistics=() if self.disable_opt_rtn else {"channels"},
            quantized_inputs=True,
            weight_headroom=1.0 if self.disable_opt_rtn else 1.8,
            input_headroom=2.0,
        )

    def notes(self) -> list[str]:
        notes = ["enable_torch_compile has no effect; nothing is compiled."] * bool(self.enable_torch_compile)
        return notes + ["device_ids has no effect; use --device, or several ranks."] * (self.device_ids is not None)

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """Where tuning starts."""
        importance = layers.statistics.power if layers.statistics.count else None
        results = []
        for weight, rule in zip(layers.weights, layers.rules, strict=True):
            if self.disable_opt_rtn or observer_search(rule.args):
                grid = observe(weight, rule, importance)
            else:
                grid = search_grid(weight, rule, range_factors(rule.args), importance, norm=2)
            results.append(round_to_nearest(weight, rule, grid=grid))
        return results

    def tune(self, block: Block) -> list[QuantizedWeight]:
        parts = zip(block.weights, block.start, block.rules, strict=True)
        layers = [_Rounding(dense, start, rule, self._rate(rule)) for dense, start, rule in parts]
        generator = torch.Generator().manual_seed(block.seed)
        rows = itertools.chain.from_iterable(block.shuffled(block.rows, generator) for _ in itertools.count())
        for step in range(self.iters):
            values = [layer.values() for layer in layers]
            gradients = block.gradients(values, list(itertools.islice(rows, min(self.batch_size, len(block.rows)))))
            for layer in layers:
                layer.step(values.pop(0), gradients.pop(0), 1 - step / self.iters)
        return [layer.quantized() for layer in layers]

    def _rate(self, rule: GridRule) -> float:
        """The first learning rate, which falls linearly to 0. The default is llm-compressor's."""
        return self.lr or (2 if self.iters >= 1000 and rule.args.num_bits <= 3 else 1) / self.iters

    def cost(self, rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        return Cost(4 * 6 * rows * columns, elements=100.0 * rows * columns * (not self.disable_opt_rtn))

    def tuning_cost(self, weights: int, active: float, rows: int, length: float) -> Cost:
        flops = 6.0 * active * self.iters * min(self.batch_size, rows) * length
        return Cost(4 * 5 * weights, flops, 14.0 * weights * self.iters)


class _Rounding(TrainableWeight):
    offset: Tensor

    def __init__(self, dense: Tensor, start: QuantizedWeight, rule: GridRule, rate: float) -> None:
        super().__init__(dense, start)
        self.rule, self.rate, self.offset = rule, rate, torch.zeros_like(self.weight)
        # Moving a scale undoes the rounding learnt so far: the more so, the finer the grid. Floats gain little by it.
        share = min(4.0 ** (4 - self.args.num_bits), 1.0) if self.args.type == "int" else 0.1
        self.scale_rate = share * min(rate, _MAX_SCALE_RATE)
        self.factor, self.shift = torch.ones_like(self.scale), torch.zeros_like(self.scale)
        #: A float grid's codes are unevenly spaced, and an offset moves in units of the spacing around it.
        self.spacing = None if self.args.type == "int" else _spacing(self.unrounded(), rule)

    def step(self, values: Tensor, gradient: Tensor, decay: float) -> None:
        of_weight, of_scale, of_zero_point = self.backward(values, gradient)
        direction = of_weight.sign_()
        self.offset.sub_(direction if self.spacing is None else direction.mul_(self.spacing), alpha=self.rate * decay)
        self.factor.sub_(of_scale.sign_(), alpha=self.scale_rate * decay).clamp_(0.25, 2.0)
        wanted = self.start.scale[..., None] * self.factor
        self.scale = storable_scale(wanted, self.args, self.rule.dtype, self.start.global_scale)
        if of_zero_point is not None and self.start.zero_point is not None:
            self.shift.sub_(of_zero_point.sign_(), alpha=4 * self.scale_rate * decay)
            self.zero_point = (self.start.zero_point[..., None] + self.shift).round_().clamp_(*code_range(self.args))


def _spacing(codes: Tensor, rule: GridRule) -> Tensor:
    _, top, first_power, magic = rounding_constants(rule.args)
    power = codes.abs().clamp_(first_power, top).log2_().floor_().exp2_()
    return power.mul_(magic / (1.5 * 2**23))
