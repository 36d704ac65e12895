"""Fitting group sizes to the widths of a model's layers."""

import math

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.settings import RecipeGroup
from hf_quant_plugin.utils.wording import some
from hf_quant_plugin.write.runtimes.base import PresetRules

PREFERRED_SIZES = (128, 64, 32)


def with_group_size(group: RecipeGroup, size: int) -> RecipeGroup:
    """A copy of a config group with this group size for its weights. -1 means one scale per output channel."""
    weights: QuantArgs = group.weights.replace(group_size=size, strategy="group" if size > 0 else "channel")
    return group.model_copy(update={"weights": weights, "fit_group_size": False})


def fit(group: RecipeGroup, widths: dict[str, int], rules: PresetRules) -> tuple[RecipeGroup, str]:
    """A config group with its group size fitted to the layers' `widths`, and the reason for that size.

    Unless the runtime needs a certain size, it is the largest preferred size among those that divide the most widths.
    """
    if required := rules.required_group_size(group.scheme):
        size, reason = required
        return with_group_size(group, size), reason
    size = max(PREFERRED_SIZES, key=lambda size: sum(width % size == 0 for width in widths.values()))
    return with_group_size(group, size), "the largest of 128, 64 and 32 that fits"


def misfits(group: RecipeGroup, widths: dict[str, int], ragged: bool) -> list[str]:
    """The layers whose width the group's sizes do not divide. `ragged` allows a short last group, if the grid does."""
    grids = [args for args in (group.weights, group.input_activations) if args is not None]
    sizes = [args.group_size for args in grids if args.group_size and (args.grid.column_multiple > 1 or not ragged)]
    return [name for name, width in widths.items() if any(width % size for size in sizes)]


def misfit_error(group: RecipeGroup, widths: dict[str, int], bad: list[str]) -> RecipeError:
    """The error for the layers `bad`, whose width the group size does not divide. It lists the sizes that fit."""
    layers = some(f"{name} ({widths[name]} inputs)" for name in bad)
    remedy = "Leave them dense with --ignore (ignore), or use another scheme."
    if group.weights.type == "int" and group.weights.group_size:
        common = math.gcd(*widths.values())
        sizes = [size for size in range(min(common, 1024), 1, -1) if common % size == 0]
        powers = [size for size in sizes if size >= 16 and size & (size - 1) == 0] or sizes[:4]
        remedy = (
            f"Group sizes that fit: {', '.join([*map(str, powers), '-1 (per channel)'])}. Choose one with --group-size "
            "(group_size), or leave these layers dense with --ignore (ignore)."
        )
    size = group.weights.group_size
    if not size and group.input_activations is not None:
        size = group.input_activations.group_size
    return RecipeError(f"The group size {size} does not divide the width of {len(bad)} layers: {layers}. {remedy}")
