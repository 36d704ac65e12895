"""The variants of one request: each of the sizes in `--size 3GB,4GB`, or of the names in `--recipe Q3_K_M,Q6_K`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_quant_plugin.checkpoint.source import PathArgument
from hf_quant_plugin.errors import HfQuantError, RecipeError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike
from hf_quant_plugin.make.recipes.messages import suggest
from hf_quant_plugin.write.runtimes.table import file_format_of, mixes


@dataclass(frozen=True)
class Variant:
    """One quantized model that a request asks for."""

    recipe: RecipeLike | None
    options: Options
    #: The folder or file to write, if the user names one.
    output: PathArgument | None


def variants_of(recipe: RecipeLike | None, given: dict[str, Any], output: PathArgument | None) -> list[Variant]:
    """The variants that a recipe and the given `QuantizeOptions` ask for.

    If there are several, each has its name added to `output`, as in model-Q6_K.gguf or model-3GB.
    """
    names, sizes = _recipe_names(recipe), _sizes(given.get("size"))
    if not names and not sizes:
        return [Variant(recipe, Options(**given), output)]
    if names and (given.get("size") is not None or given.get("bits") is not None):
        raise RecipeError("A size target chooses the schemes itself. Give either several recipes or several sizes.")
    variants = [Variant(name, Options(**given), _named(output, name)) for name in names]
    for size in sizes:
        values: dict[str, Any] = {**given, "size": size}
        variants.append(Variant(recipe, Options(**values), _named(output, size)))
    if len({(str(variant.recipe), variant.options.size) for variant in variants}) < len(variants):
        raise HfQuantError(f"{', '.join(names or sizes)} names the same model twice; list each once.")
    return variants


def _recipe_names(recipe: RecipeLike | None) -> list[str]:
    """The presets and mixes in a list with commas, or none if the recipe is anything else."""
    if not isinstance(recipe, str) or "," not in recipe:
        return []
    names = [name.strip().upper() for name in recipe.split(",")]
    known = [*PRESETS, *mixes()]
    if not all(name.replace("_", "").isalnum() for name in names) or not any(name in known for name in names):
        return []
    for name in names:
        if name not in known:
            raise RecipeError(f"{name!r} is not a preset, and only those can be listed. {suggest(name, known)}")
    return names


def _sizes(size: object) -> list[str]:
    """The sizes in a list with commas, or none if there is just one. Each needs a unit, so 1,500MB is no list."""
    sizes = ["".join(part.split()) for part in size.split(",")] if isinstance(size, str) else []
    return sizes if len(sizes) > 1 and all(part[-1:].isalpha() for part in sizes) else []


def _named(output: PathArgument | None, name: str) -> Path | None:
    """The output with a variant's name at the end of the folder's name, or before the file's suffix."""
    if output is None:
        return None
    path = Path(output)
    if file_format_of(path) is not None:
        return path.with_stem(f"{path.stem}-{name}")
    path = path if path.name not in ("", "..") else path.resolve()
    return path.parent / f"{path.name}-{name}"
