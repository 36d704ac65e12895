"""The parts of a recipe that modifiers share: config groups, mappings and the cache's scheme."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from hf_quant_plugin.formats.compressed_tensors import STATIC_CACHES
from hf_quant_plugin.formats.grids import GGML_GRIDS, WIDE_GRIDS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.make.algorithms.observers import SEARCH_DEFAULTS

OBSERVERS = ("minmax", "static_minmax", "memoryless_minmax", "memoryless", *SEARCH_DEFAULTS)


class Strict(BaseModel):
    """The base class of recipe settings: a pydantic model that refuses unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ObserverOptions(Strict):
    """The keys that a scheme's `observer_kwargs` may hold. Their defaults are in `SEARCH_DEFAULTS`."""

    averaging_constant: float | None = Field(None, ge=0, le=1)
    maxshrink: float | None = Field(None, ge=0, le=1)
    grid: float | None = Field(None, gt=0, le=1000)
    norm: float | None = Field(None, gt=0, le=10)
    expand: float | None = Field(None, gt=0, le=10)
    grid_type: Literal["linear", "exponential"] | None = None
    magnitude_normalization: bool | None = None
    # The keys below end llm-compressor's search early, or make its fallbacks errors. They have no effect here, where
    # every candidate is tried.
    patience: float | None = Field(None, ge=0)
    triton_error_buffer: float | None = None
    strict: bool | None = None


def _as_list(names: object) -> object:
    """A recipe's list of names, where one name or None may stand for the list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else names


#: Names of modules or classes, or `re:` patterns.
Names = Annotated[list[str], BeforeValidator(_as_list)]


def _check_observer(args: QuantArgs) -> QuantArgs:
    """`args` with its observer checked, and its `observer_kwargs` in their proper types: YAML reads `1e-2` as text."""
    if args.observer not in (None, *OBSERVERS):
        raise ValueError(f"observer {args.observer!r} is not supported; use one of {', '.join(OBSERVERS)}")
    try:
        options = ObserverOptions.model_validate(args.observer_kwargs).model_dump(exclude_none=True)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        unknown = f"not supported; use {', '.join(ObserverOptions.model_fields)}"
        problem = unknown if error["type"] == "extra_forbidden" else f"invalid: {error['msg']}"
        raise ValueError(f"observer_kwargs {error['loc'][0]!r} is {problem}") from None
    for key in (*SEARCH_DEFAULTS["mse"], "grid_type", "magnitude_normalization"):
        if options.get(key) and args.observer not in SEARCH_DEFAULTS:
            raise ValueError(f"observer_kwargs {key} needs an observer that searches: {', '.join(SEARCH_DEFAULTS)}")
    return args.model_copy(update={"observer_kwargs": options})


ObservedArgs = Annotated[QuantArgs, AfterValidator(_check_observer)]


class RecipeGroup(Strict):
    """One of a recipe's config groups: the targeted layers, and the scheme that they get."""

    targets: Names = Field(min_length=1)
    weights: ObservedArgs
    input_activations: ObservedArgs | None = None
    format: str | None = None
    #: Whether the group size becomes the largest that fits the model, as it does for a scheme that is given by name.
    fit_group_size: bool = False

    @model_validator(mode="after")
    def _check_scheme(self) -> Self:
        if self.weights.grid in WIDE_GRIDS.values():
            raise ValueError(f"{self.weights} only holds tensors of GGUF files; use one of {', '.join(GGML_GRIDS)}")
        _ = self.scheme  # building the scheme raises if its parts do not go together
        return self

    @property
    def scheme(self) -> Scheme:
        """The group's quantization of weights and inputs, with its storage format."""
        return Scheme(weights=self.weights, input_activations=self.input_activations, format=self.format or "")


class Mapping(Strict):
    """A recipe's choice of one fold: a smooth layer and its balance layers.

    The smooth layer's output is divided by a scale, and the balance layers' columns are multiplied by it.
    """

    smooth_layer: str
    balance_layers: Names = Field(min_length=1)

    @model_validator(mode="before")
    @classmethod
    def _accept_pairs(cls, raw: Any) -> Any:
        """A mapping's fields, from SmoothQuant's `[balance_layers, smooth_layer]` pair or from AWQ's dictionary."""
        if isinstance(raw, list | tuple) and len(raw) == 2:
            return {"balance_layers": raw[0], "smooth_layer": raw[1]}
        if isinstance(raw, dict):  # no hook target is needed, since the data flow shows where to measure
            return {key: value for key, value in raw.items() if key != "activation_hook_target"}
        return raw


#: A modifier's mappings. None stands for every exact fold that the data flow shows.
Mappings = Annotated[list[Mapping], Field(min_length=1)] | None


def _check_cache(cache: QuantArgs) -> QuantArgs:
    """The key-value cache's scheme, after checking that it has static scales per tensor or per head."""
    if cache.strategy not in STATIC_CACHES or cache.dynamic:
        raise ValueError("kv_cache_scheme must be static, with strategy 'tensor' or 'attn_head'")
    return cache


CacheScheme = Annotated[ObservedArgs, AfterValidator(_check_cache)]
