"""The interface between an algorithm and the calibration passes, which know it only by its `needs` and methods."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from torch import Tensor

from hf_quant_plugin.algorithms.observers import SEARCH_DEFAULTS, GridRule
from hf_quant_plugin.algorithms.statistics import InputStatistics, Statistic
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import QuantizedWeight
from hf_quant_plugin.utils.progress import Progress
from hf_quant_plugin.utils.ranks import Ranks

RANGE_OBSERVERS = ("minmax", "static_minmax", "memoryless_minmax", "memoryless")
OBSERVERS = (*RANGE_OBSERVERS, "mse", "memoryless_mse", "imatrix_mse")
#: `patience` ends llm-compressor's search early; here every candidate is tried.
_OBSERVER_OPTIONS = {"patience": 1e9, "averaging_constant": 1, "maxshrink": 1, "grid": 1000, "norm": 10, "expand": 10}


Names = Annotated[list[str], BeforeValidator(lambda raw: [] if raw is None else [raw] if isinstance(raw, str) else raw)]
#: Maps a `[K]` smooth scale to the nearest that can be folded. With grouped-query attention, columns share a channel.
Tie = Callable[[Tensor], Tensor]
#: A step's loss against the dense model, if each weight is replaced by `f(log_smooth_scale, weight, rule)`.
DistillationLoss = Callable[[int, Callable[[Tensor, Tensor, GridRule], Tensor]], Tensor]


def _check_observer(args: QuantArgs | None, weights: bool) -> None:
    if args is None:
        return
    known = OBSERVERS if weights else OBSERVERS[:-1]
    if args.observer not in (None, *known):
        raise ValueError(f"observer {args.observer!r} is not supported; use one of {', '.join(known)}")
    for key, value in args.observer_kwargs.items():
        if key not in _OBSERVER_OPTIONS:
            raise ValueError(f"observer_kwargs {key!r} is not supported; use {', '.join(_OBSERVER_OPTIONS)}")
        if not isinstance(value, int | float) or not 0 < value <= _OBSERVER_OPTIONS[key]:
            raise ValueError(f"observer_kwargs {key} must be above 0 and at most {_OBSERVER_OPTIONS[key]:g}")
        if key in SEARCH_DEFAULTS["mse"] and args.observer in (None, *RANGE_OBSERVERS):
            raise ValueError(f"observer_kwargs {key} needs the observer mse or imatrix_mse")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Group(Strict):
    """The layers that get one scheme."""

    targets: Names = Field(min_length=1)
    weights: QuantArgs
    input_activations: QuantArgs | None = None
    format: str | None = None
    #: Set for a named scheme: the group size is then the largest that fits the model.
    fit_group_size: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_observer(self.scheme.weights, weights=True)
        _check_observer(self.input_activations, weights=False)
        return self

    @property
    def scheme(self) -> Scheme:
        return Scheme(weights=self.weights, input_activations=self.input_activations, format=self.format or "")


class Mapping(Strict):
    """A layer whose output is divided by a scale, and layers whose weights are multiplied by it."""

    smooth_layer: str
    balance_layers: Names = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _accept_pairs(cls, raw: Any) -> Any:
        if isinstance(raw, list | tuple) and len(raw) == 2:
            return {"balance_layers": raw[0], "smooth_layer": raw[1]}
        if isinstance(raw, dict):  # the data flow shows where to measure
            return {key: value for key, value in raw.items() if key != "activation_hook_target"}
        return raw


#: None: every exact fold that the data flow shows.
Mappings = Annotated[list[Mapping], Field(min_length=1)] | None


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
class Needs:
    """What the passes must provide. The default is nothing: no calibration data is read."""

    #: What is optimized at once: the layers that share an input, or, by `Quantizer.train`, the whole model.
    scope: Literal["layer", "model"] = "layer"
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

    def smooth_scale(self, layers: BalanceLayers) -> Tensor:
        """The `[K]` scale that divides the layers' input and multiplies their columns."""
        raise NotImplementedError

    def smoothing_cost(self, active: float, total: int, width: int, tokens: int) -> Cost:
        """Beyond one forward pass, for a model of `total` weights, of which a token meets `active`."""
        return Cost()

    def to_dict(self) -> dict[str, Any]:
        """The settings as a saved recipe spells them."""
        return self.model_dump(mode="json", exclude_none=True)


class Quantizer(Modifier):
    """A modifier that quantizes the targets of its config groups."""

    #: Whether a recipe may set `actorder` for all groups. It then defaults to `static`.
    takes_actorder: ClassVar[bool] = False
    config_groups: dict[str, Group] = Field(default_factory=dict)
    kv_cache_scheme: QuantArgs | None = None
    bypass_divisibility_checks: bool = False

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        cache = self.kv_cache_scheme
        if cache is not None and (cache.strategy != "tensor" or cache.dynamic):
            raise ValueError("kv_cache_scheme must be static, with strategy 'tensor'")
        _check_observer(cache, weights=False)
        return self

    def adjust_rule(self, rule: GridRule) -> GridRule:
        """The scheme's rule for scales, with this modifier's options."""
        return rule

    def quantize(self, layers: Layers) -> list[QuantizedWeight]:
        """The layers have the same scheme. With several ranks, each gets some of the rows of every weight."""
        raise NotImplementedError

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
        return fields
