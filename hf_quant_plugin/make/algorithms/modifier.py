"""The interface between an algorithm and the calibration passes, which know it only by its `needs` and methods."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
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

#: Maps a `[K]` smooth scale to the nearest that can be folded. With grouped-query attention, columns share a channel.
Tie = Callable[[Tensor], Tensor]
#: A step's loss against the dense model, if each weight is replaced by `f(log_smooth_scale, weight, rule)`.
DistillationLoss = Callable[[int, Callable[[Tensor, Tensor, GridRule], Tensor]], Tensor]


@dataclass(frozen=True)
class Smoothing:
    """What `Modifier.smooth_scale` needs."""

    statistics: Collection[Statistic] = ()
    mappings: Mappings = None
    #: The balance layers that it sees: those that it quantizes, that the recipe quantizes, or that mappings list.
    layers: Literal["own", "quantized", "listed"] = "own"
    prefer_norms: bool = False  # without mappings, smooth only after norms, if the model has such folds
    max_tokens: int | None = None  # calibrate on about this many, spread over the data
    max_rows: int | None = None  # calibrate on this many, from the data's start
    folded: bool = True  # False, with model scope: unmapped layers store their scale, and apply it at run time


@dataclass(frozen=True)
class Rotation:
    """Which activations turn, by matrices that are folded into the weights on both sides."""

    residual: bool
    values: bool  # within each attention head
    block_size: int | None = None  # of the residual stream's matrix; None is its whole width


@dataclass(frozen=True)
class Needs:
    """What the passes must provide. The default is nothing: no calibration data is read."""

    #: What is optimized at once: the layers that share an input; then also a block, by `Modifier.tune`; or the
    #: whole model, by `Quantizer.train`. A quantizer tunes its own layers, another modifier those of earlier ones.
    scope: Literal["layer", "block", "model"] = "layer"
    #: For block scope, the target: the dense model's output at that block, or the dense block's on the same input.
    teacher: Literal["model", "block"] = "model"
    least_rows: int = 1  # for block scope
    rotation: Rotation | None = None
    smoothing: Smoothing | None = None
    statistics: Collection[Statistic] = ()  # for `Quantizer.quantize`, as is the rest
    quantized_inputs: bool = False  # apply the scheme's activation quantization during calibration
    drift: bool = False  # run the dense model too, for `InputStatistics.drifts`
    token_weights: bool = False  # weight each token by how much an error on it matters
    weight_headroom: float = 1.0  # NVFP4's global scale covers this multiple of the largest weight
    input_headroom: float = 1.0  # and this multiple of the largest input


class Cost(NamedTuple):
    """Rough counts, for the dry run's estimate."""

    memory: int = 0  # bytes at the peak
    flops: float = 0.0  # in matrix products
    elements: float = 0.0  # in elementwise operations
    calls: float = 0.0  # of operations on small tensors


@dataclass
class Layers:
    """The `[N, K]` weights of layers that share an input, and that input's statistics."""

    weights: list[Tensor]
    rules: list[GridRule]
    statistics: InputStatistics


@dataclass
class BalanceLayers(Layers):
    input_activations: QuantArgs | None
    tie: Tie
    storable: Tie  # `tie`, then the cast to the smooth layer's dtype
    ranks: Ranks


class Block(Protocol):
    """The layers to tune in one block. The loss is the mean squared error between its output and the teacher's.

    Every rank must make the same calls, and gets the same results.
    """

    weights: list[Tensor]  # dense
    rules: list[GridRule]
    start: list[QuantizedWeight]
    rows: list[int]  # the numbers of the calibration rows that reach the block
    seed: int

    def shuffled(self, rows: Sequence[int], generator: Generator) -> list[int]:
        """A random order in which the ranks take turns."""

    def loss(self, weights: Sequence[QuantizedWeight], rows: Sequence[int]) -> float: ...

    def gradients(self, values: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
        """Of the loss, for the `[N, K]` fake-quantized weights."""


class Modifier(Strict):
    """An algorithm. Its fields are its keys in a recipe, and it overrides the methods that its `needs` call for."""

    name: ClassVar[str]
    ignore: Names = Field(default_factory=list)

    @property
    def title(self) -> str:
        return self.name.removesuffix("Modifier")

    @property
    def needs(self) -> Needs:
        return Needs()

    def notes(self) -> list[str]:
        """For the report: the settings that have no effect."""
        return []

    def rotation(self, size: int, generator: Generator) -> Callable[[Tensor], Tensor]:
        """A function that multiplies each run of `size` values in the last dimension by one orthogonal matrix."""
        raise NotImplementedError

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` scale that divides the layers' input and multiplies their columns."""
        raise NotImplementedError

    def smoothing_cost(self, active: float, total: int, width: int, tokens: int) -> Cost:
        """Beyond one forward pass, for a model of `total` weights, of which a token meets `active`."""
        return Cost()

    def tune(self, block: Block) -> list[QuantizedWeight]:
        """For block scope. The result is kept only if its loss over all rows is below that of `block.start`."""
        raise NotImplementedError

    def tuning_cost(self, weights: int, active: float, rows: int, length: float) -> Cost:
        """Of `tune`, for a block of so many `weights`, of which a token meets `active`."""
        return Cost()

    def to_dict(self) -> dict[str, Any]:
        """The settings as a saved recipe spells them."""
        return self.model_dump(mode="json", exclude_none=True)


class Quantizer(Modifier):
    """A modifier that quantizes the targets of its config groups."""

    #: Whether a recipe may set `actorder` for all groups. It then defaults to `static`.
    takes_actorder: ClassVar[bool] = False
    config_groups: dict[str, RecipeGroup] = Field(default_factory=dict)
    #: The targets of an `UNQUANTIZED` group. They compete for layers as any group's do, and those they win stay dense.
    unquantized: Names = Field(default_factory=list, exclude=True)
    kv_cache_scheme: CacheScheme | None = None
    bypass_divisibility_checks: bool = False

    def adjust_rule(self, rule: GridRule) -> GridRule:
        """The scheme's rule for scales, with this modifier's options."""
        return rule

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The layers have the same scheme. With several ranks, each gets some of the rows of every weight."""
        raise NotImplementedError

    def quantize_table(self, weight: Tensor, rule: GridRule) -> QuantizedWeight:
        """For a table that no head shares, which has no inputs to calibrate on."""
        return round_to_nearest(weight, rule)

    def train(self, log_scales: list[Tensor], loss: DistillationLoss, ranks: Ranks, progress: Progress) -> list[float]:
        """For model scope: optimize the logarithms of the smooth scales in place, and return each step's loss."""
        raise NotImplementedError

    def cost(self, rows: int, columns: int, fused_rows: Sequence[int], tokens: float) -> Cost:
        """Of quantizing one layer. `fused_rows` has the rows of each layer that shares its input, itself included."""
        return Cost(4 * 6 * rows * columns)

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        for group in fields["config_groups"].values():
            if not group["fit_group_size"]:
                del group["fit_group_size"]
        if self.unquantized:
            fields["config_groups"]["UNQUANTIZED"] = self.unquantized
        return fields
