"""The interface between an algorithm and the calibration passes, which know it only by its `needs` and methods."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from pydantic import Field
from torch import Generator, Tensor

from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.make.algorithms.observers import GridRule, round_to_nearest
from hf_quant_plugin.make.algorithms.settings import CacheScheme, Mappings, Names, RecipeGroup, Strict
from hf_quant_plugin.make.algorithms.statistics import InputStatistics, Statistic
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.ranks import Ranks

#: A function from a `[K]` smooth scale to the nearest one that can be folded. With grouped-query attention, several
#: columns come from one channel of the smooth layer, and so must have the same scale.
Tie = Callable[[Tensor], Tensor]
#: A differentiable function `(log_smooth_scale, weight, rule)` that returns the fake-quantized `[N, K]` weight.
FakeQuantize = Callable[[Tensor, Tensor, GridRule], Tensor]
#: A function `(step, fake_quantize)` that returns the fake-quantized model's loss against the dense one on that step's
#: batch.
DistillationLoss = Callable[[int, FakeQuantize], Tensor]


@dataclass(frozen=True)
class Smoothing:
    """What the smoothing pass must provide to `Modifier.smooth_scale`, and at which folds.

    A fold divides the output of a smooth layer by a scale, and multiplies the columns of its balance layers by it.
    """

    statistics: Collection[Statistic] = ()
    mappings: Mappings = None
    #: The balance layers that the modifier sees: those that it quantizes itself, those that the recipe quantizes,
    #: or those that the mappings list.
    layers: Literal["own", "quantized", "listed"] = "own"
    #: Whether, without mappings, only the folds after norms are used if the model has any.
    prefer_norms: bool = False
    #: The pass calibrates on about this many tokens, spread over the data.
    max_tokens: int | None = None
    #: The pass calibrates on this many rows, from the start of the data.
    max_rows: int | None = None
    #: Whether all scales are folded. If not, an unmapped layer stores its scale and applies it at run time, which
    #: only a modifier with model scope can ask for.
    folded: bool = True


@dataclass(frozen=True)
class Rotation:
    """Which activations a modifier rotates, by orthogonal matrices that are folded into the weights on both sides."""

    #: Whether the residual stream is rotated.
    residual: bool
    #: Whether the values within each attention head are rotated.
    values: bool
    #: The size of the residual stream's matrix. None stands for the stream's whole width.
    block_size: int | None = None


@dataclass(frozen=True)
class Needs:
    """What the calibration passes must provide to a modifier. By default that is nothing, and no data is read."""

    #: What is optimized at once: the layers that share an input; then also a block, by `Modifier.tune`; or the whole
    #: model, by `Quantizer.train`. A quantizer tunes its own layers, and another modifier those of earlier quantizers.
    scope: Literal["layer", "block", "model"] = "layer"
    #: The target of block tuning: the dense model's output at that block, or the dense block's on the same input.
    teacher: Literal["model", "block"] = "model"
    #: The fewest calibration rows on which a block can be tuned.
    least_rows: int = 1
    rotation: Rotation | None = None
    smoothing: Smoothing | None = None

    # The fields below are for `Quantizer.quantize`.

    statistics: Collection[Statistic] = ()
    #: Whether the scheme's activation quantization is applied during calibration.
    quantized_inputs: bool = False
    #: Whether the dense model runs too, so that `InputStatistics.drift` is filled in.
    drift: bool = False
    #: Whether the statistics weight each token by how much an error on it matters.
    token_weights: bool = False
    #: Whether the statistics and the layers' outputs may be multiplied in the device's fast precision.
    fast_products: bool = False
    #: NVFP4's global weight scale covers this multiple of the largest weight.
    weight_headroom: float = 1.0
    #: NVFP4's global input scale covers this multiple of the largest input.
    input_headroom: float = 1.0


class Cost(NamedTuple):
    """Rough counts of an algorithm's memory and work, from which a dry run estimates the real ones."""

    #: The bytes held at the peak.
    memory: int = 0
    #: The floating-point operations in matrix products.
    flops: float = 0.0
    #: The elements that elementwise operations go through.
    elements: float = 0.0
    #: The number of operations on small tensors.
    calls: float = 0.0
    #: The operations in matrix products that use the device's fast precision, which `flops` does not count.
    fast_flops: float = 0.0
    #: The bytes that are read, hashed, compared or written.
    file_bytes: float = 0.0


@dataclass
class Layers:
    """The `[N, K]` weights of layers that share an input, and that input's statistics."""

    weights: list[Tensor]
    rules: list[GridRule]
    statistics: InputStatistics
    #: Where each of `weights` starts among the stacked rows of the whole layers, for which the drift is summed.
    first_rows: Sequence[int] = field(default=(0,), kw_only=True)


@dataclass
class BalanceLayers(Layers):
    """The layers whose columns one smooth scale multiplies, with the limits on that scale."""

    input_activations: QuantArgs | None
    tie: Tie
    #: The same as `tie`, followed by the rounding of the smooth layer's weight to its stored dtype.
    storable: Tie
    ranks: Ranks


class Block(Protocol):
    """One transformer block's layers, as `Modifier.tune` sees them, with a loss and its gradients.

    The loss is the mean squared error between the block's output and the teacher's. Every rank must make the same
    calls, and gets the same results.
    """

    #: The dense `[N, K]` weights.
    weights: list[Tensor]
    rules: list[GridRule]
    #: The quantized weights from which tuning starts.
    start: list[QuantizedWeight]
    #: The numbers of the calibration rows that reach the block.
    rows: list[int]
    seed: int

    def shuffled(self, rows: Sequence[int], generator: Generator) -> list[int]:
        """The rows in a random order in which the ranks take turns, so that all have work in each step."""

    def loss(self, weights: Sequence[QuantizedWeight], rows: Sequence[int]) -> float:
        """The mean loss on these calibration rows, with the layers quantized as `weights`."""

    def gradients(self, values: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
        """The gradient of the mean loss on these rows, for each of the `[N, K]` fake-quantized weights `values`."""


class Modifier(Strict):
    """The base class of algorithms, which recipes call modifiers.

    A subclass's fields are its keys in a recipe, and it overrides the methods that its `needs` call for.
    """

    #: The modifier's name in a recipe.
    name: ClassVar[str]
    ignore: Names = Field(default_factory=list)

    @property
    def title(self) -> str:
        """The algorithm's name in messages, such as "GPTQ"."""
        return self.name.removesuffix("Modifier")

    @property
    def needs(self) -> Needs:
        """What the calibration passes must provide to this modifier."""
        return Needs()

    def notes(self) -> list[str]:
        """The report's notes on settings that have no effect."""
        return []

    def rotation(self, size: int, generator: Generator) -> Callable[[Tensor], Tensor]:
        """A function that multiplies each run of `size` values in the last dimension by one orthogonal matrix."""
        raise NotImplementedError

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` scale that divides the layers' input and multiplies their columns."""
        raise NotImplementedError

    def smoothing_cost(self, active: float, total: int, width: int, tokens: int) -> Cost:
        """The estimated cost of smoothing, beyond one forward pass over `tokens` tokens.

        The model is `width` wide and has `total` weights, of which a token meets `active`.
        """
        return Cost()

    def tune(self, block: Block) -> list[QuantizedWeight]:
        """The block's quantized weights after tuning, for a modifier with block scope.

        The result is kept only if its loss over all rows is below that of `block.start`.
        """
        raise NotImplementedError

    def tuning_cost(self, weights: int, active: float, rows: int, length: float) -> Cost:
        """The estimated cost of tuning one block on `rows` rows of `length` tokens.

        The block has `weights` weights, of which a token meets `active`.
        """
        return Cost()

    def to_dict(self) -> dict[str, Any]:
        """The settings as a saved recipe spells them."""
        return self.model_dump(mode="json", exclude_none=True)


class Quantizer(Modifier):
    """A modifier that quantizes the targets of its config groups."""

    #: Whether a recipe may set `actorder` for all groups at once. If so, `actorder` defaults to `static`.
    takes_actorder: ClassVar[bool] = False
    config_groups: dict[str, RecipeGroup] = Field(default_factory=dict)
    #: The targets of an `UNQUANTIZED` group. They compete for layers as any group's do, and those they win stay dense.
    unquantized: Names = Field(default_factory=list, exclude=True)
    kv_cache_scheme: CacheScheme | None = None
    bypass_divisibility_checks: bool = False

    def adjust_rule(self, rule: GridRule) -> GridRule:
        """The scheme's rule for choosing scales, changed by this modifier's options."""
        return rule

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The quantized weight of each of these layers, which share an input and a scheme.

        With several ranks, each rank gets some of the rows of every weight.
        """
        raise NotImplementedError

    def quantize_table(self, weight: Tensor, rule: GridRule) -> QuantizedWeight:
        """The quantized weight of an embedding table that no head shares, and that so has no inputs to calibrate on."""
        return round_to_nearest(weight, rule)

    def train(self, log_scales: list[Tensor], loss: DistillationLoss, ranks: Ranks, progress: Progress) -> list[float]:
        """Optimize the logarithms of the smooth scales in place, and return each step's loss.

        Only a modifier with model scope is trained.
        """
        raise NotImplementedError

    def cost(self, rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        """The estimated cost of quantizing one `[rows, columns]` weight, calibrated on `tokens` tokens.

        `fused_rows` has the row count of each layer that shares its input, its own included.
        """
        return Cost(4 * 6 * rows * columns)

    def to_dict(self) -> dict[str, Any]:
        """The settings as a saved recipe spells them, with the `UNQUANTIZED` group among the config groups."""
        fields = super().to_dict()
        for group in fields["config_groups"].values():
            if not group["fit_group_size"]:
                del group["fit_group_size"]
        if self.unquantized:
            fields["config_groups"]["UNQUANTIZED"] = self.unquantized
        return fields
