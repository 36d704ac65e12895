"""The parts of a recipe that modifiers share: config groups, mappings and the cache's scheme."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from hf_quant_plugin.algorithms.observers import SEARCH_DEFAULTS
from hf_quant_plugin.formats.compressed_tensors import STATIC_CACHES
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme

RANGE_OBSERVERS = ("minmax", "static_minmax", "memoryless_minmax", "memoryless")


OBSERVERS = (*RANGE_OBSERVERS, "mse", "memoryless_mse", "imatrix_mse")


#: `patience` ends llm-compressor's search early; here every candidate is tried.
_OBSERVER_OPTIONS = {"patience": 1e9, "averaging_constant": 1, "maxshrink": 1, "grid": 1000, "norm": 10, "expand": 10}


Names = Annotated[list[str], BeforeValidator(lambda raw: [] if raw is None else [raw] if isinstance(raw, str) else raw)]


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


def _check_cache(cache: QuantArgs) -> QuantArgs:
    if cache.strategy not in STATIC_CACHES or cache.dynamic:
        raise ValueError("kv_cache_scheme must be static, with strategy 'tensor' or 'attn_head'")
    _check_observer(cache, weights=False)
    return cache


CacheScheme = Annotated[QuantArgs, AfterValidator(_check_cache)]
