"""Turning whatever a user passes as `recipe` into a Recipe."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_quant_plugin.errors import HfQuantError, RecipeError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.targets import Matcher
from hf_quant_plugin.make.algorithms.equalize import gains_much
from hf_quant_plugin.make.algorithms.modifier import Modifier, Quantizer
from hf_quant_plugin.make.algorithms.realign import Realign
from hf_quant_plugin.make.recipes.llm_compressor import MAX_GROUPS, read_config, read_recipe
from hf_quant_plugin.make.recipes.messages import check_count, expect_mapping, suggest
from hf_quant_plugin.make.recipes.qconfig import read_qconfig
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.utils import safe_yaml
from hf_quant_plugin.utils.defaults import DEFAULT_PRESET
from hf_quant_plugin.utils.wording import CURLY_QUOTES
from hf_quant_plugin.write.runtimes.table import mixes

RecipeLike = str | os.PathLike[str] | dict[str, Any] | list[Any] | Recipe
MAX_QCONFIG_LAYERS = 100_000
_FILE_NAMES = ("recipe.yaml", "qconfig.json", "config.json")
_CONFIG_KEYS = ("quantization_config", "compression_config")


def load_recipe(recipe: RecipeLike | None) -> Recipe:
    """The Recipe for the name of a preset or a mix, or for a path, a text or a dict in one of the three recipe formats.

    The formats are llm-compressor's recipes, compressed-tensors configs and Neural Compressor's qconfig.json.
    """
    if isinstance(recipe, Recipe):
        return recipe
    if recipe is None:
        recipe = DEFAULT_PRESET
    if isinstance(recipe, str) and (name := recipe.strip().upper()) in PRESETS:
        equalize = gains_much(PRESETS[name].weights, PRESETS[name].input_activations)
        return Recipe(read_recipe({Realign.name: {"scheme": name, "equalize": equalize}}), preset=name)
    if isinstance(recipe, str) and "\n" not in recipe and (name := recipe.strip().upper()) in mixes():
        return replace(load_recipe(DEFAULT_PRESET), mix=name)
    data = safe_yaml.check_extent(_plain_data(recipe), safe_yaml.MAX_JSON_VALUES)
    _refuse_curly_quotes(data)
    modifiers = _read_modifiers(data)
    if not modifiers:
        raise RecipeError("The recipe is empty: it has no modifier and quantizes no layer. Add one, or name a preset.")
    _check_patterns(modifiers)
    return Recipe(modifiers)


def _plain_data(recipe: RecipeLike) -> Any:
    """The dicts and lists of a recipe that is given as such, as text, or as the path of a file or a folder."""
    if isinstance(recipe, dict | list):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise RecipeError(f"A recipe is a preset name, a path, text or a dict, not a {type(recipe).__name__}.")
    # os.path.exists, unlike Path.exists, answers False for text that cannot be a path.
    if isinstance(recipe, str) and not os.path.exists(recipe):  # noqa: PTH110
        if not recipe.strip() or "\n" in recipe or ": " in recipe or recipe.lstrip("\ufeff ").startswith(("{", "[")):
            return safe_yaml.parse(recipe)
        hint = suggest(recipe, [*PRESETS, *mixes()])
        raise RecipeError(f"The recipe {recipe!r:.200} is neither a file nor a preset. {hint}")
    path = Path(recipe)
    if path.is_dir():
        path = next((path / name for name in _FILE_NAMES if (path / name).exists()), path / _FILE_NAMES[0])
    return safe_yaml.parse(safe_yaml.read_file(path))


def _refuse_curly_quotes(data: Any) -> None:
    """Raise if a string in the recipe starts with a curly quote.

    YAML keeps a word processor's quotes as part of the text, so a name in them would match no layer.
    """
    if isinstance(data, str) and data.startswith(CURLY_QUOTES):
        raise RecipeError(f"The recipe has {data:.80} in curly quotes. Replace them by straight ones.")
    if isinstance(data, dict | list):
        for item in [*data, *data.values()] if isinstance(data, dict) else data:
            _refuse_curly_quotes(item)


def _read_modifiers(data: Any) -> list[Modifier]:
    """The modifiers of a parsed recipe, whose format is recognised by its keys."""
    if isinstance(data, dict) and any(str(key).lstrip().startswith("(") for key in data):
        check_count(len(data), MAX_QCONFIG_LAYERS, "layers")
        check_count(len(set(map(repr, data.values()))), MAX_GROUPS, "sets of options")
        for entry in data.values():
            safe_yaml.check_extent(entry, safe_yaml.MAX_VALUES)
        return read_qconfig(expect_mapping(data, "The qconfig"))
    safe_yaml.check_extent(data, safe_yaml.MAX_VALUES)
    if isinstance(data, list):
        return read_recipe(data)
    data = expect_mapping(data, "The recipe")
    for holder in (data, data.get("text_config")):  # The data may be a model's whole config.json.
        for key in _CONFIG_KEYS:
            if isinstance(holder, dict) and key in holder:
                return read_config(expect_mapping(holder[key], key))
    if "config_groups" in data or "quant_method" in data:
        return read_config(data)
    return read_recipe(data)


def _entries(modifier: Modifier) -> list[str]:
    """All the layer names and patterns in a modifier's settings."""
    entries = list(modifier.ignore)
    smoothing = modifier.needs.smoothing
    if isinstance(modifier, Quantizer):
        entries += [target for group in modifier.config_groups.values() for target in group.targets]
        entries += modifier.unquantized
    if smoothing and smoothing.mappings:
        for mapping in smoothing.mappings:
            entries += [mapping.smooth_layer, *mapping.balance_layers]
    for entry in entries:
        if entry.startswith(('r"', "r'")):
            raise RecipeError(f"{modifier.name}: {entry} is Python's syntax; in a recipe write '{entry[2:-1]}'.")
    return entries


def _check_patterns(modifiers: list[Modifier]) -> None:
    """Raise if the recipe's patterns are invalid, or together exceed the limits on patterns."""
    try:
        Matcher(entry for modifier in modifiers for entry in _entries(modifier))
    except HfQuantError as error:
        raise RecipeError(str(error)) from None
