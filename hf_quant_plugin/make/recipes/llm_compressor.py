"""Reading llm-compressor's recipes, old and new, and compressed-tensors configs that are used as recipes."""

import re
from collections.abc import Iterator
from typing import Any

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.compressed_tensors import STOCK_REFUSAL_KEY, is_guard, is_unquantized
from hf_quant_plugin.formats.grids import GGML_GRIDS
from hf_quant_plugin.formats.presets import PRESETS, UNQUANTIZED, UNSUPPORTED_PRESETS
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.awq import Awq
from hf_quant_plugin.make.algorithms.modifier import Modifier, Quantizer
from hf_quant_plugin.make.algorithms.rtn import Rtn
from hf_quant_plugin.make.recipes.messages import check_count, expect_mapping, suggest, validate
from hf_quant_plugin.make.recipes.recipe import MODIFIERS

MAX_MODIFIERS = 1_000
MAX_GROUPS = 20_000
_MAX_CONFIG_KEYS = 1_000

#: The features that are not supported, each with the words that mark it in the names of llm-compressor's modifiers.
_REFUSED = {
    "sparsity": ("SparseGPT", "Wanda", "Pruning", "Sparsity"),
    "run-time rotation": ("QuIP",),
    "distillation": ("Distillation",),
}
#: These keys steer only llm-compressor's scheduling and memory use, and cannot change a result.
_WITHOUT_EFFECT = (
    *("sequential_update", "sequential_targets", "offload_hessians", "offload_device", "batched_quantization"),
    *("index", "group", "start", "end", "update", "requires_calibration_data", "awq_chunk_memory"),
    *("initialized_", "initialized_structure_", "finalized_", "started_", "ended_"),
)
_OBSERVER_KEYS = {
    "weight_observer": "weights",
    "input_observer": "input_activations",
    "output_observer": "output_activations",
}
_OBSERVER_PARTS = {"weights": "weights", "input": "input_activations", "output": "output_activations"}
_SCHEME_KEYS = ("config_groups", "scheme", "targets", "observer", *_OBSERVER_KEYS)
_OLD_AWQ_KEYS = {"bits": "num_bits", "symmetric": "symmetric", "group_size": "group_size"}
_STAGE_OR_GROUP = re.compile(r"(_stage(_\d+)?|modifiers)$", re.IGNORECASE)
_CONFIG_KEYS = ("config_groups", "ignore", "kv_cache_scheme")


def read_recipe(data: dict[str, Any] | list[Any]) -> list[Modifier]:
    """The modifiers of a parsed llm-compressor recipe, in order."""
    entries = list(_entries(data, "The recipe"))
    check_count(len(entries), MAX_MODIFIERS, "modifiers")
    check_count(sum(_count_groups(raw) for _, raw in entries), MAX_GROUPS, "config groups")
    for name, _ in entries:  # This comes first, since no other correction would help.
        for feature, words in _REFUSED.items():
            if name not in MODIFIERS and any(word in name for word in words):
                raise RecipeError(f"{name} asks for {feature}, which is not supported; remove the modifier.")
    modifiers: list[Modifier] = []
    awq_grid: dict[str, Any] = {}
    for name, raw in entries:
        fields = {key: value for key, value in expect_mapping(raw, name).items() if key not in _WITHOUT_EFFECT}
        if name == "IMatrixGatherer":  # Here, the observers that need input statistics ask for them.
            continue
        if name == "LogarithmicEqualizationModifier":
            name, fields = "SmoothQuantModifier", {**fields, "algorithm": "log_equalization"}
        if name not in MODIFIERS:
            raise RecipeError(f"{name!r} is not a modifier. {suggest(name, MODIFIERS)}")
        cls = MODIFIERS[name]
        if name == "AWQModifier":
            awq_grid = {new: fields.pop(old) for old, new in _OLD_AWQ_KEYS.items() if old in fields}
            modifiers += _read_awq(fields)
        elif issubclass(cls, Quantizer):
            if name == "GPTQModifier" and not (fields.get("config_groups") or fields.get("scheme")):
                fields = _inherit_scheme(fields, modifiers)
            modifiers.append(_read_quantizer(cls, fields, name))
        else:
            # An empty value asks for the default, but an empty `max_grad_norm` for no clipping.
            given = {key: value for key, value in fields.items() if value is not None or key == "max_grad_norm"}
            modifiers.append(validate(cls, given, name))
    return modifiers + _apply_legacy_awq_scheme(awq_grid, modifiers)


def read_config(config: dict[str, Any]) -> list[Modifier]:
    """The modifiers for a compressed-tensors `quantization_config` that is used as a recipe: rounding to nearest."""
    if config.get("quant_method", "compressed-tensors") not in ("compressed-tensors", "sparseml"):
        raise RecipeError(f"quant_method {config['quant_method']!r:.60} is no recipe; use a compressed-tensors config.")
    for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
        if config.get(key) and expect_mapping(config[key], key).get("format") != "dense":
            raise RecipeError(f"{key} asks for sparsity or rotation, which is not supported; remove it.")
    check_count(_count_groups(config), MAX_GROUPS, "config groups")
    check_count(len(config), _MAX_CONFIG_KEYS, "keys in its quantization_config")
    for key in config:  # Producers add keys of their own, so only near misses are refused.
        if key not in _CONFIG_KEYS and (hint := suggest(key, _CONFIG_KEYS)).startswith("Did"):
            raise RecipeError(f"quantization_config has the unknown key {key!r}. {hint}")
    fields = {key: config[key] for key in _CONFIG_KEYS if key in config}
    return [_read_quantizer(Rtn, fields, "quantization_config")]


def _count_groups(fields: Any) -> int:
    holders = (fields.get("config_groups"), fields.get("scheme")) if isinstance(fields, dict) else ()
    return sum(len(groups) for groups in holders if isinstance(groups, dict))


def _entries(node: Any, where: str, level: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each modifier's name and raw settings in order, from stages, groups, lists or the top of the recipe."""
    if isinstance(node, list):
        for item in node:
            yield from _entries(item, where, level)
        return
    for key, value in expect_mapping(node, where).items():
        if key == "run_type" or (key in ("version", "metadata", "args") and level == 0):
            if key == "run_type" and str(value).lower() != "oneshot":
                yield f"run_type: {value}", None
        elif key[:1].isupper() and not _STAGE_OR_GROUP.search(key):
            yield key, value
        elif level < 2 and isinstance(value, dict | list):
            yield from _entries(value, key, level + 1)
        elif value is not None or level >= 2:
            raise RecipeError(f"{where} has {key!r} where a stage or a modifier belongs. {suggest(key, MODIFIERS)}")


def _read_awq(fields: dict[str, Any]) -> list[Modifier]:
    """The modifiers for an AWQModifier. Its older form carries a scheme, and means AWQ and then rounding to nearest."""
    own = {k: v for k, v in fields.items() if k not in (*_SCHEME_KEYS, *Quantizer.model_fields) and v is not None}
    rest = {key: value for key, value in fields.items() if key not in own and value is not None}
    awq = validate(Awq, {**own, "ignore": rest.get("ignore")}, Awq.name, _SCHEME_KEYS)
    if not any(rest.get(key) for key in ("config_groups", "scheme", "kv_cache_scheme")):
        return [awq]
    return [awq, _read_quantizer(Rtn, rest, Awq.name)]


def _apply_legacy_awq_scheme(awq_grid: dict[str, Any], modifiers: list[Modifier]) -> list[Modifier]:
    """The quantizer to add for the oldest form of AWQModifier, which states the grid of its search as `awq_grid`.

    If the recipe has quantizers already, none is added, and one of them must use that grid.
    """
    if not awq_grid:
        return []
    groups = [group for m in modifiers if isinstance(m, Quantizer) for group in m.config_groups.values()]
    if not groups:
        group = {"targets": "Linear", "weights": {"num_bits": 4, "group_size": 128, **awq_grid}}
        return [_read_quantizer(Rtn, {"config_groups": {"group_0": group}, "ignore": "lm_head"}, Awq.name)]
    if not any(all(getattr(group.weights, key) == value for key, value in awq_grid.items()) for group in groups):
        raise RecipeError(f"AWQModifier is set for {awq_grid}, which no quantizer uses; remove these keys from it.")
    return []


def _inherit_scheme(fields: dict[str, Any], modifiers: list[Modifier]) -> dict[str, Any]:
    """The settings of a GPTQModifier without a scheme, merged with those of the QuantizationModifier before it.

    Early recipes are written in that way. The QuantizationModifier is removed from `modifiers`.
    """
    fields = {key: value for key, value in fields.items() if key not in ("quantize", "targets")}
    if modifiers and modifiers[-1].name == "QuantizationModifier":
        earlier = modifiers.pop()
        inherited = earlier.model_dump(include=set(Quantizer.model_fields))
        ignore = validate(Modifier, {"ignore": fields.get("ignore")}, "GPTQModifier").ignore
        return {**fields, **inherited, "ignore": earlier.ignore + ignore, "unquantized": vars(earlier)["unquantized"]}
    return fields


def _read_quantizer(cls: type[Quantizer], fields: dict[str, Any], where: str) -> Quantizer:
    """Build a quantizer from its raw settings, which may give schemes as `scheme` or as `config_groups`."""
    actorder = fields.pop("actorder", "default") if cls.takes_actorder else None
    fields = {key: value for key, value in fields.items() if value is not None}
    targets = fields.pop("targets", ["Linear"])
    scheme = fields.pop("scheme", None)
    raw_groups = expect_mapping(fields.pop("config_groups", None), f"{where}.config_groups")
    if scheme and raw_groups:
        raise RecipeError(f"{where} has both scheme and config_groups; keep one.")
    if isinstance(scheme, str):
        raw_groups = {scheme: targets}
    elif scheme:
        raw_groups = expect_mapping(scheme, f"{where}.scheme")
        if "weights" in raw_groups:
            raw_groups = {"group_0": raw_groups}
    observers = _observers(fields, where)
    groups = {}
    unquantized = []
    for label, raw in raw_groups.items():
        group = expect_mapping(raw, label) if isinstance(raw, dict) else _named_scheme(label, raw, where)
        if is_guard(group):
            continue
        group.pop(STOCK_REFUSAL_KEY, None)
        if is_unquantized(group):
            unquantized += validate(Modifier, {"ignore": group.get("targets", targets)}, f"{where}.{label}").ignore
            continue
        if group.pop("output_activations", None):
            raise RecipeError(f"{where}.{label} has output_activations, which are not supported; remove them.")
        if group.get("weights") is None and group.get("input_activations"):
            raise RecipeError(f"{where}.{label} quantizes no weights, which is not supported; add weights.")
        for key, observer in observers.items():
            if isinstance(group.get(key), dict):
                group[key] = {**group[key], "observer": observer}
        if isinstance(group.get("weights"), dict) and actorder:
            group["weights"] = _with_actorder(group["weights"], actorder, f"{where}.{label}")
        groups[label] = {"targets": targets, **group}
    modifier = validate(cls, {"unquantized": unquantized, **fields, "config_groups": groups}, where, _SCHEME_KEYS)
    if not groups and modifier.kv_cache_scheme is None:
        raise RecipeError(f"{where} has no scheme; add one such as 'scheme: W4A16', or config_groups.")
    return modifier


def _named_scheme(name: str, targets: Any, where: str) -> dict[str, Any]:
    """The raw config group for a scheme's name, such as W4A16, and its targets."""
    if name.upper() == UNQUANTIZED:
        return {"targets": targets}
    if name.upper() in UNSUPPORTED_PRESETS:
        raise RecipeError(f"{where}: the scheme {name} is not supported. {suggest('', PRESETS)}")
    if name.upper() in GGML_GRIDS:
        return {"targets": targets, "weights": {"type": name}}
    if name.upper() not in PRESETS:
        raise RecipeError(f"{where}: {name!r} is not a scheme. {suggest(name, [*PRESETS, *GGML_GRIDS])}")
    scheme = PRESETS[name.upper()]
    fits = scheme.weights.type == "int" and scheme.weights.strategy == "group"
    return {"targets": targets, **scheme.model_dump(exclude={"format"}), "fit_group_size": fits}


def _observers(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """Remove the observers that are set on a modifier itself from `fields`, and return them by what they observe.

    A bare name is the observer of the weights.
    """
    raw = fields.pop("observer", None)
    given = {"weights": raw} if isinstance(raw, str) else expect_mapping(raw, f"{where}.observer")
    if (unknown := min(set(given) - _OBSERVER_PARTS.keys(), default=None)) is not None:
        raise RecipeError(f"{where}.observer has the key {unknown!r}. {suggest(unknown, _OBSERVER_PARTS)}")
    observers = {_OBSERVER_PARTS[key]: value for key, value in given.items()}
    return observers | {key: fields.pop(field) for field, key in _OBSERVER_KEYS.items() if field in fields}


def _with_actorder(weights: dict[str, Any], actorder: Any, where: str) -> dict[str, Any]:
    """A group's raw `weights` with the modifier's `actorder` moved into them. If both leave it out, it is `weight`."""
    own = validate(QuantArgs, weights, f"{where}.weights").actorder
    if actorder == "default":
        return {**weights, "actorder": own or "weight"}
    wanted = validate(QuantArgs, {**weights, "actorder": actorder}, f"{where}.weights").actorder
    if own not in (None, wanted):
        raise RecipeError(f"{where} has actorder {own!r} and its modifier has {actorder!r}; keep one.")
    return {**weights, "actorder": wanted}
