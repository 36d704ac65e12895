"""The typed recipe: modifiers in their current spelling, which is also the one that is written."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from hf_quant_plugin.algorithms.observers import SEARCH_DEFAULTS, DoubleQuant
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme

RANGE_OBSERVERS = ("minmax", "static_minmax", "memoryless_minmax", "memoryless")
OBSERVERS = (*RANGE_OBSERVERS, "mse", "memoryless_mse", "imatrix_mse")
#: `patience` ends the peer's search early; here every candidate is tried.
_OBSERVER_OPTIONS = {"patience": 1e9, "averaging_constant": 1, "maxshrink": 1, "grid": 1000, "norm": 10, "expand": 10}


def as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(as_list)]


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
        if isinstance(raw, dict):  # the target only tells the peer where to measure, which the data flow shows
            return {key: value for key, value in raw.items() if key != "activation_hook_target"}
        return raw


class Modifier(Strict):
    name: ClassVar[str]
    ignore: Names = []


class Smoothing(Modifier):
    #: None: every exact fold that the data flow shows.
    mappings: Annotated[list[Mapping], Field(min_length=1)] | None = None


class SmoothQuant(Smoothing):
    name = "SmoothQuantModifier"
    smoothing_strength: float = Field(0.5, ge=0, le=1)
    algorithm: Literal["smoothquant", "log_equalization"] = "smoothquant"
    num_calibration_steps: PositiveInt | None = None


class Awq(Smoothing):
    name = "AWQModifier"
    duo_scaling: bool | Literal["both"] = True
    n_grid: int = Field(20, ge=1, le=1000)


class Rounding(Modifier):
    """A modifier that quantizes."""

    config_groups: dict[str, Group] = {}
    kv_cache_scheme: QuantArgs | None = None
    bypass_divisibility_checks: bool = False

    @model_validator(mode="after")
    def _check_cache(self) -> Self:
        cache = self.kv_cache_scheme
        if cache is not None and (cache.strategy != "tensor" or cache.dynamic):
            raise ValueError("kv_cache_scheme must be static, with strategy 'tensor'")
        _check_observer(cache, weights=False)
        return self


class Nearest(Rounding):
    """Round to nearest, with Neural Compressor's options for the grid."""

    name = "QuantizationModifier"
    use_full_range: bool | None = None
    use_double_quant: bool = False
    double_quant_bits: int = Field(8, ge=2, le=8)
    double_quant_use_sym: bool = True
    double_quant_group_size: int = Field(256, ge=1, le=1 << 20)

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        floats = any(group.weights.type != "int" for group in self.config_groups.values())
        if floats and (self.use_double_quant or self.use_full_range is not None):
            raise ValueError("use_full_range and use_double_quant are for integer weights")
        return self

    @property
    def double_quant(self) -> DoubleQuant | None:
        double = DoubleQuant(self.double_quant_bits, self.double_quant_use_sym, self.double_quant_group_size)
        return double if self.use_double_quant else None


class Teq(Nearest):
    name = "TEQModifier"
    #: True: scales are folded into earlier layers. False: each layer that `mappings` omits keeps its own.
    folding: bool = True
    mappings: Annotated[list[Mapping], Field(min_length=1)] | None = None
    steps: int = Field(48, ge=1, le=1_000_000)
    learning_rate: float = Field(0.02, gt=0, le=1)

    @model_validator(mode="after")
    def _check_unfolded(self) -> Self:
        schemes = [group.scheme for group in self.config_groups.values()]
        if not self.folding and any(s.weights.type != "int" or s.input_activations for s in schemes):
            raise ValueError("folding: false is for integer weights without input_activations; set folding: true")
        return self


class Gptq(Rounding):
    name = "GPTQModifier"
    block_size: PositiveInt = 128
    dampening_frac: float = Field(0.01, ge=0, le=1e6)


class Realign(Rounding):
    name = "RealignModifier"
    equalize: bool = True
    correct_drift: bool = True
    weigh_tokens: bool = True
    shrink_hessian: bool = True
    search_scales: bool = True
    sweeps: int = Field(2, ge=0, le=100)


MODIFIERS: dict[str, type[Modifier]] = {cls.name: cls for cls in (SmoothQuant, Awq, Nearest, Gptq, Teq, Realign)}


@dataclass
class Recipe:
    modifiers: list[Modifier]
    #: The name, if this is a preset. Presets leave heads, routers and image or audio towers dense.
    preset: str | None = None

    def to_yaml(self) -> str:
        """Plain YAML, one stage per modifier, with every setting written out."""
        stages = {}
        for index, modifier in enumerate(self.modifiers, 1):
            fields = modifier.model_dump(mode="json", exclude_none=True)
            if isinstance(modifier, Nearest):  # so that the peer, too, can read a plain one
                unused = [key for key in fields if "double_quant" in key and not modifier.use_double_quant]
                fields = {key: value for key, value in fields.items() if key not in unused}
            if isinstance(modifier, SmoothQuant) and modifier.mappings:
                fields["mappings"] = [[m.balance_layers, m.smooth_layer] for m in modifier.mappings]
            for group in fields.get("config_groups", {}).values():
                if not group["fit_group_size"]:
                    del group["fit_group_size"]
            if isinstance(modifier, Gptq):
                fields["actorder"] = None  # each group has its own
            stages[f"step{index}_stage"] = {"default_modifiers": {modifier.name: fields}}
        return yaml.safe_dump(stages, sort_keys=False, default_flow_style=None, width=120)
