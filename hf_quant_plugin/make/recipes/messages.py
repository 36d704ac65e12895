"""Errors about recipes that say where the mistake is and what was probably meant."""

import difflib
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.settings import Mapping, RecipeGroup

Model = TypeVar("Model", bound=BaseModel)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that suggests the known word closest to `word`, or lists them all if none is close."""
    by_case = {option.lower(): option for option in known}
    if close := difflib.get_close_matches(str(word)[:100].lower(), by_case, n=1, cutoff=0.7):
        return f"Did you mean {by_case[close[0]]!r}?"
    return f"Use one of: {', '.join(by_case.values())}."


def check_count(count: int, limit: int, what: str) -> None:
    """Raise if a recipe has more than `limit` of something. `what` names that thing in the plural."""
    if count > limit:
        raise RecipeError(
            f"The recipe has more than {limit:,} {what}; use a few config groups, with patterns as targets."
        )


def expect_mapping(value: Any, where: str) -> dict[str, Any]:
    """A part of a recipe as a new dict with string keys. None gives an empty dict, and anything else is an error."""
    if value is not None and not isinstance(value, dict):
        raise RecipeError(f"{where} must be a mapping of keys to values, not {value!r:.60}. Check the indentation.")
    return {str(key): item for key, item in (value or {}).items()}


def validate(cls: type[Model], data: Any, where: str, more_keys: Iterable[str] = ()) -> Model:
    """Build a pydantic model from a part of a recipe, or raise a RecipeError that says `where` the mistake is.

    `more_keys` are keys that the caller has already handled, which may be suggested for a misspelt one.
    """
    try:
        return cls.model_validate(data)
    except ValidationError as invalid:
        error = min(invalid.errors(include_url=False), key=lambda found: found["type"] != "extra_forbidden")
    path = [str(part) for part in error["loc"]]
    if error["type"] != "extra_forbidden":
        got = f" (got {error['input']!r:.60})" if isinstance(error["input"], str | int | float) else ""
        raise RecipeError(f"{'.'.join([where, *path])}: {error['msg'].removeprefix('Value error, ')}{got}.")
    *parents, key = path
    if not parents:
        known = [*cls.model_fields, *more_keys]
    elif parents[-1] in ("weights", "input_activations", "kv_cache_scheme"):
        known = list(QuantArgs.model_fields)
    else:
        known = list((Mapping if "mappings" in parents else RecipeGroup).model_fields)
    raise RecipeError(f"{'.'.join([where, *parents])} has the unknown key {key!r}. {suggest(key, known)}")
