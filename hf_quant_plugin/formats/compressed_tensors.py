"""The `quantization_config` of compressed-tensors. Every published form is read, and one minimal form is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.formats import scheme as formats
from hf_quant_plugin.formats.grids import MXFP8
from hf_quant_plugin.formats.presets import PRESETS, UNQUANTIZED, UNSUPPORTED_PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.targets import Matcher

METHOD = "compressed-tensors"
#: The prefix of a format's name when layers are stored as they multiply, `[N, K]`, while readers expect another form
#: (Conv1D, or projections that are permuted on loading). Other readers would silently misread such layers, whereas an
#: unknown format makes them raise.
MODULE_LAYOUT = "module-layout-"

#: The strategies of a key-value cache whose scales are stored.
STATIC_CACHES = ("tensor", "attn_head")

#: A key in the first group, whose value says what stock transformers would misread. Its parser refuses a group with
#: an unknown key and quotes the key, whereas vLLM takes only the keys that it knows.
STOCK_REFUSAL_KEY = "transformers_needs_import_hf_quant_plugin"

#: With `dequantize=True`, stock transformers decodes all layers but experts by the first group that seems to be theirs,
#: and so misreads mixed widths silently. This target matches nothing, but comes first, with a grid on which it raises.
LINEARS_GUARD = "re:^decode_layers_by_their_own_groups$"
#: The guard that checkpoints of version 0.2.0 have for experts of mixed widths.
_EXPERTS_GUARD = "re:^decode_experts_by_their_own_groups$"
_GUARD_WEIGHTS = QuantArgs(num_bits=8, symmetric=False, strategy="group", group_size=7)

_FORMATS = (
    formats.PACKED_INT,
    formats.SCALED_PACKED_INT,
    formats.NVFP4,
    formats.MXFP4,
    formats.MXFP6,
    formats.MXFP8,
    formats.INT_BYTES,
    formats.FLOAT_BYTES,
    formats.NAIVE_BYTES,
    formats.GGML_PACKED,
)
_MIXED = "mixed-precision"
_DYNAMIC_CACHES = ("tensor", "token", "group")
_STATUSES = ("initialized", "calibration", "frozen", "compressed", "decompressed")
_Model = TypeVar("_Model", bound=BaseModel)


class StockFeatureError(UnsupportedError):
    """The error for a checkpoint's feature that this package lacks, and that stock transformers may have."""


@dataclass(frozen=True)
class Group:
    """One entry of `config_groups`: a scheme, and the names, patterns or classes of the layers that have it."""

    targets: tuple[str, ...]
    scheme: Scheme


@dataclass(frozen=True)
class CompressedConfig:
    """A parsed config of compressed-tensors, which says what scheme each layer and the key-value cache have."""

    groups: tuple[Group, ...]
    ignore: tuple[str, ...] = ()
    kv_cache_scheme: QuantArgs | None = None
    #: Whether the format's name has the prefix MODULE_LAYOUT.
    module_layout: bool = False
    #: Whether the weights are packed. Under another status they may still be floats beside their scales.
    compressed: bool = True
    #: Whether the checkpoint dates from 2024, when placeholder tensors were stored and all-zero ones left out.
    legacy: bool = False
    #: Whether `ignore` names every targeted layer that stays dense. auto-round omits the head, and a config that is
    #: nested in `text_config` does not speak of the other towers.
    ignore_is_complete: bool = True
    #: The targets of groups that quantize nothing. They compete with the others, and the layers they win are dense.
    unquantized: tuple[str, ...] = ()
    #: The targets of the groups that exist only to make stock transformers raise, such as LINEARS_GUARD.
    guards: tuple[str, ...] = ()
    #: What stock transformers cannot read in this checkpoint, if the config is to make it raise.
    stock_refusal: str | None = None

    @cached_property
    def _matchers(self) -> tuple[Matcher, Matcher, dict[str, Scheme | None]]:
        """The matchers of all targets and of `ignore`, and each target's scheme."""
        schemes: dict[str, Scheme | None] = {target: group.scheme for group in self.groups for target in group.targets}
        schemes |= dict.fromkeys(self.unquantized)
        return Matcher(schemes), Matcher(self.ignore), schemes

    def __deepcopy__(self, memo: Any) -> "CompressedConfig":
        # transformers copies a model's config often, and this may hold many thousands of names.
        return self

    def scheme_for(self, names: Sequence[str], classes: Sequence[str]) -> Scheme | None:
        """The scheme of a module that goes by these names, or None if it stays dense."""
        targets, ignore, schemes = self._matchers
        target = targets.best(names, classes)
        if target is None or ignore.best(names, classes) is not None:
            return None
        return schemes[target]

    def to_dict(self) -> dict[str, Any]:
        """The config as it is written into config.json, with the fewest keys that readers need."""
        prefix = MODULE_LAYOUT if self.module_layout else ""
        groups: dict[str, Any] = {}
        # Files are written with sorted keys, and the guards must come first there too.
        named = {f"decoding_guard_{i}": Group((t,), Scheme(weights=_GUARD_WEIGHTS)) for i, t in enumerate(self.guards)}
        named |= {f"group_{index}": group for index, group in enumerate(self.groups)}
        for name, group in named.items():
            scheme = group.scheme
            entry = {"targets": list(group.targets), "weights": _write_args(scheme.weights)}
            if scheme.input_activations is not None:
                entry["input_activations"] = _write_args(scheme.input_activations)
            groups[name] = {**entry, "format": prefix + scheme.format}
        used = {entry["format"] for entry in groups.values()} or {"dense"}
        if self.stock_refusal is not None:
            # A checkpoint that quantizes only its cache has no group yet.
            groups.setdefault("group_0", {"targets": []})[STOCK_REFUSAL_KEY] = self.stock_refusal
        if self.unquantized:
            groups[UNQUANTIZED] = list(self.unquantized)
        config = {
            "quant_method": METHOD,
            "format": used.pop() if len(used) == 1 else _MIXED,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": list(self.ignore),
        }
        if self.kv_cache_scheme is not None:
            config["kv_cache_scheme"] = _write_args(self.kv_cache_scheme)
        return config

    @classmethod
    def from_dict(cls, raw: Any, legacy: bool = False, nested: bool = False) -> "CompressedConfig":
        """Parse a `quantization_config`. `legacy` and `nested` say where in config.json it stood.

        A feature that this package lacks raises UnsupportedError, and an invalid config raises CheckpointError.
        """
        raw = _mapping(raw, "quantization_config")
        _check_sparsity(raw)
        _check_transforms(raw)
        status = str(raw.get("quantization_status") or "initialized").lower()
        if status not in _STATUSES:
            raise CheckpointError(f"quantization_status is {status!r}; it must be one of {', '.join(_STATUSES)}.")
        kv_raw = raw.get("kv_cache_scheme")
        kv = None if kv_raw is None else _read_args(kv_raw, "kv_cache_scheme")
        if kv is not None and not _is_cache_scheme(kv):
            raise StockFeatureError(f"A kv_cache_scheme of {kv} is not supported.")
        entries = _mapping(raw.get("config_groups") or {}, "config_groups")
        first = entries.get("group_0")
        refusal = first.get(STOCK_REFUSAL_KEY) if isinstance(first, Mapping) else None
        guards = {name: entry["targets"][0] for name, entry in entries.items() if is_guard(entry)}
        read = [_read_group(name, entry, raw.get("format")) for name, entry in entries.items() if name not in guards]
        groups = tuple(Group(targets, scheme) for targets, scheme in read if scheme is not None)
        if not groups and kv is None:
            raise StockFeatureError("The config has no config_groups with weights, so there is nothing to keep packed.")
        # Of two groups with the same target, the later wins.
        winners = {target: scheme for targets, scheme in read for target in targets}
        names = [raw.get("format"), *(entry.get("format") for entry in entries.values() if isinstance(entry, Mapping))]
        config = cls(
            groups=groups,
            guards=tuple(guards.values()),
            stock_refusal=None if refusal is None else str(refusal),
            unquantized=tuple(target for target, scheme in winners.items() if scheme is None),
            ignore=_names(raw.get("ignore") or [], "ignore"),
            kv_cache_scheme=kv,
            module_layout=any(str(name).startswith(MODULE_LAYOUT) for name in names),
            compressed=status == "compressed",
            legacy=legacy or ("version" not in raw and isinstance(raw.get("global_compression_ratio"), float)),
            ignore_is_complete=not nested and raw.get("provider") != "auto-round",
        )
        # This call compiles the patterns, so that a bad one is refused before any download.
        config.scheme_for((), ())
        return config


def _is_cache_scheme(args: QuantArgs) -> bool:
    """Whether a key-value cache can be quantized in this way."""
    is_known_grid = args.type == "int" or (args.type == "float" and args.num_bits > 4)
    return is_known_grid and args.strategy in (_DYNAMIC_CACHES if args.dynamic else STATIC_CACHES)


def _write_args(args: QuantArgs) -> dict[str, Any]:
    """A grid as it is written into config.json, with the keys that vLLM and compressed-tensors need."""
    # vLLM reads `symmetric`, `strategy` and `dynamic` without applying defaults to all of them.
    written = {key: value for key, value in args.model_dump(mode="json").items() if value is not None and value != {}}
    if args.strategy != "group":
        # Without groups, `actorder` says only how the codes were found, and older readers refuse it.
        written.pop("actorder", None)
    if args.dynamic is True:
        # Readers warn about an observer that has nothing to observe.
        written.pop("observer", None)
    if args.dynamic == "local":
        # Without this key, compressed-tensors does not round the live scales of NVFP4 inputs.
        written["scale_dtype"] = "torch.float8_e4m3fn"
    return written


def _mapping(value: Any, field: str) -> Mapping[str, Any]:
    """The value of a config's field, which must be a mapping."""
    if not isinstance(value, Mapping):
        raise CheckpointError(f"{field} must be a mapping, not {type(value).__name__}; correct config.json.")
    return value


def _names(value: Any, field: str) -> tuple[str, ...]:
    """The value of a config's field as a tuple of names. A single name counts as a list of one."""
    value = [value] if isinstance(value, str) else value
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise CheckpointError(f"{field} must be a list of names or patterns; correct config.json.")
    return tuple(value)


def validate(model: type[_Model], data: Mapping[str, Any], field: str) -> _Model:
    """An instance of a pydantic class, built from a config's `field`. Invalid data raises CheckpointError."""
    try:
        return model.model_validate(dict(data))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join([field, *map(str, first["loc"][:1])])
        raise CheckpointError(f"{where} is invalid: {first['msg'].removeprefix('Value error, ')}.") from None


def _read_args(raw: Any, field: str) -> QuantArgs:
    """The grid that a config's field describes. Grids that this package lacks raise StockFeatureError."""
    raw = _mapping(raw, field)
    kind = str(raw.get("type")).lower()
    bits = raw.get("num_bits", 8)
    strategy = str(raw.get("strategy")).lower()
    if kind == "codebook":
        raise StockFeatureError(f"{field} has type 'codebook', which is not supported.")
    if (kind, bits) == ("float", 6) and not (raw.get("group_size") == 32 and "uint8" in str(raw.get("scale_dtype"))):
        raise StockFeatureError(f"{field} asks for 6-bit floats other than MXFP6, which are not supported.")
    if kind != "float" and bits == 1:
        raise StockFeatureError(f"{field} asks for 1-bit integers (num_bits 1), which are not supported.")
    if (kind, bits, raw.get("symmetric")) == ("float", 8, False):
        raise StockFeatureError(f"{field} asks for asymmetric FP8 (symmetric false), which is not supported.")
    if strategy == "tensor_group" and (kind, bits) != ("float", 4):
        raise StockFeatureError(f"{field} has strategy {strategy!r}, which is not supported for it.")
    # Other keys describe how the scales were found, not what they mean.
    known = {key: value for key, value in raw.items() if key in QuantArgs.model_fields}
    return validate(QuantArgs, known, field)


def is_guard(group: Any) -> bool:
    """Whether a config group is a guard, which matches no layer and only makes stock transformers raise."""
    return isinstance(group, Mapping) and group.get("targets") in ([_EXPERTS_GUARD], [LINEARS_GUARD])


def is_unquantized(group: Mapping[str, Any]) -> bool:
    """Whether a config group has targets and no grids, as compressed-tensors writes its preset UNQUANTIZED."""
    parts = ("weights", "input_activations", "output_activations")
    has_only_known_keys = group.keys() <= {"targets", "format", STOCK_REFUSAL_KEY, *parts}
    return has_only_known_keys and all(group.get(part) is None for part in parts)


def _read_group(name: str, entry: Any, top_format: Any) -> tuple[tuple[str, ...], Scheme | None]:
    """The targets of a config group and their scheme, which is None if they stay dense."""
    field = f"config_groups.{name}"
    if isinstance(entry, list):
        if name.upper() == UNQUANTIZED:
            return _names(entry, field), None
        if name.upper() in UNSUPPORTED_PRESETS:
            raise StockFeatureError(f"The preset {name} is not supported.")
        if name.upper() not in PRESETS:
            raise CheckpointError(f"{field} lists targets, but {name!r} is not a preset; correct config.json.")
        preset = PRESETS[name.upper()]
        entry = {"targets": entry, **preset.model_dump(exclude={"format"})}
    entry = _mapping(entry, field)
    if is_unquantized(entry):
        return _names(entry.get("targets"), f"{field}.targets"), None
    if entry.get("output_activations") is not None:
        raise StockFeatureError(f"{field}.output_activations is not supported.")
    if entry.get("weights") is None:
        raise StockFeatureError(f"{field} has no weights; quantizing only activations or attention is not supported.")
    weights = _read_args(entry["weights"], f"{field}.weights")
    inputs = None
    if entry.get("input_activations") is not None:
        inputs = _read_args(entry["input_activations"], f"{field}.input_activations")
        if not inputs.dynamic and inputs.strategy != "tensor":
            raise StockFeatureError(
                f"{field}.input_activations: static scales per {inputs.strategy} are not supported."
            )
    stored = str(entry.get("format") or top_format or "").removeprefix(MODULE_LAYOUT)
    if stored not in (*_FORMATS, _MIXED, ""):
        raise StockFeatureError(f"The format {stored!r} of {field} is not supported.")
    if stored not in (_MIXED, "") and (weights.grid is MXFP8) != (stored == formats.MXFP8):
        raise StockFeatureError(f"{field} has {weights} weights in the format {stored!r}, which is not supported.")
    scheme = {"weights": weights, "input_activations": inputs, "format": "" if stored == _MIXED else stored}
    return _names(entry.get("targets"), f"{field}.targets"), validate(Scheme, scheme, field)


def _check_sparsity(raw: Mapping[str, Any]) -> None:
    """Refuse a config whose weights are stored in a sparse format."""
    for field in ("sparsity_config", "moe_sparsity_config"):
        sparsity = _mapping(raw.get(field) or {}, field)
        # Zeros that are stored like any other weight need nothing from us.
        if sparsity and sparsity.get("format") != "dense":
            raise UnsupportedError(
                f"{field} asks for sparse storage ({sparsity.get('format')!r}), which is not supported. "
                "Use a checkpoint without sparsity, or pass quantization_config=CompressedTensorsConfig() to try "
                "the stock loader."
            )


def _check_transforms(raw: Mapping[str, Any]) -> None:
    """Refuse a config with rotations that must be applied at run time."""
    transforms = _mapping(raw.get("transform_config") or {}, "transform_config")
    if not transforms:
        return
    try:
        groups = transforms["config_groups"].values()
        places = {step["location"] for group in groups for step in group["apply"]}
    except (KeyError, TypeError, AttributeError):
        places = {"unknown"}
    # Rotations of weights were applied before quantizing. The stock loader would skip the others silently.
    if live := places - {"weight_input", "weight_output"}:
        raise UnsupportedError(
            f"transform_config asks for rotations at run time (location {', '.join(sorted(map(str, live)))}), which "
            "are not supported. Use a checkpoint whose rotations are folded into the weights."
        )
