"""The options that stand in for writing a recipe: `method`, `ignore`, `embedding_bits`, `runtime` and `fold`."""

import copy
import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.make.algorithms.equalize import gains_much
from hf_quant_plugin.make.algorithms.modifier import Modifier, Quantizer
from hf_quant_plugin.make.algorithms.realign import Realign
from hf_quant_plugin.make.algorithms.settings import RecipeGroup
from hf_quant_plugin.make.options import METHODS, Options
from hf_quant_plugin.make.recipes.group_sizes import PREFERRED_SIZES
from hf_quant_plugin.make.recipes.index import ModuleIndex
from hf_quant_plugin.make.recipes.recipe import MODIFIERS, Recipe
from hf_quant_plugin.modeling.blocks import ancestors, matrix
from hf_quant_plugin.modeling.embeddings import find_head, token_tables
from hf_quant_plugin.modeling.expert_names import experts_of
from hf_quant_plugin.modeling.fused import model_type_of
from hf_quant_plugin.write.runtimes import size_grids
from hf_quant_plugin.write.runtimes.vllm.layers import has_dense_head, has_dense_tables


def ignored_layers(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The modules with weights that `--ignore` names: as a recipe would, by wildcards, or by a part of their path."""
    index, found = ModuleIndex(model), list[str]()
    for pattern in patterns:
        entries = [pattern]
        if not pattern.startswith("re:"):
            body = fnmatch.translate(pattern).removesuffix(r"\Z")
            entries.append(rf"re:(.*\.)?{body}$")
        if not (matched := index.select(entries)):
            raise index.unmatched(pattern, "--ignore (ignore)")
        inside = (name for name in index if not matched.keys().isdisjoint(ancestors(name)))
        found += [name for name in inside if "weight" in index[name].module._parameters]
    return list(dict.fromkeys(found))


@dataclass
class Vocabulary:
    """The token tables and the head that may be packed. Each entry of `shared` has the names of one stored matrix."""

    tables: list[str]
    head: str | None
    shared: list[list[str]]
    #: Whether the runtime needs a packed head stored apart from the table that it is tied to.
    apart: bool

    @classmethod
    def of(cls, model: nn.Module, runtime: str | None, ignored: Sequence[str]) -> "Vocabulary":
        tables, head, apart = token_tables(model), find_head(model), runtime == "vllm"
        holders: dict[int, list[str]] = {}
        for name in filter(None, [*tables, head]):
            holders.setdefault(id(model.get_submodule(name).weight), []).append(name)
        spared: set[str | None] = set(ignored)
        if apart:
            # vLLM packs no table but the first, the input embedding.
            spared.update(tables if has_dense_tables(model_type_of(model)) else tables[1:])
            spared.update([head] if has_dense_head(model_type_of(model)) else [])
        shared = [names for names in holders.values() if spared.isdisjoint(names)]
        kept = {name for names in shared for name in names}
        return cls([name for name in tables if name in kept], head if head in kept else None, shared, apart)

    def role(self, name: str) -> size_grids.Role:
        return "linear" if name == self.head else "table"

    def modifiers(self, method: str | None, grids: Mapping[str, QuantArgs]) -> list[Modifier]:
        """Layers of one weight stay tied if they have the same modifier and scheme."""
        head = [self.head] if self.head else []
        parts = [self.tables, head] if self.apart else [self.tables + head]
        chosen = ({name: grids[name] for name in names if name in grids} for names in parts)
        return [_quantizer(method, groups_of(part), fold=False) for part in chosen if part]


def groups_of(grids: Mapping[str, QuantArgs]) -> dict[str, RecipeGroup]:
    """A config group for each grid. All experts of a projection must have the same one."""
    targets: dict[QuantArgs, dict[str, None]] = {}
    for name, args in grids.items():
        if experts := experts_of(name):
            name = rf"re:{re.escape(experts)}\.\d+\.{name.rpartition('.')[2]}$"
        targets.setdefault(args, {})[name] = None
    return {
        f"group_{i}": RecipeGroup(targets=list(names), weights=args) for i, (args, names) in enumerate(targets.items())
    }


def method_modifiers(method: str | None, groups: Mapping[str, RecipeGroup], fold: bool | None = None) -> list[Modifier]:
    """The modifiers of a `--method`, the quantizer last."""
    if fold is None:
        fold = any(gains_much(group.weights, group.input_activations) for group in groups.values())
    return [*(MODIFIERS[name]() for name in METHODS[method or "realign"][:-1]), _quantizer(method, groups, fold)]


def apply_fold(modifiers: Sequence[Modifier], fold: bool | None) -> None:
    for modifier in modifiers if fold is not None else ():
        if isinstance(modifier, Realign):
            modifier.equalize = bool(fold)
        elif not fold and (modifier.needs.rotation or getattr(modifier.needs.smoothing, "folded", False)):
            raise RecipeError(f"{modifier.name} works by folding, which --no-fold (fold=False) forbids. Drop one.")


def _quantizer(method: str | None, groups: Mapping[str, RecipeGroup], fold: bool) -> Quantizer:
    cls: Any = MODIFIERS[METHODS[method or "realign"][-1]]
    order = "weight" if cls.takes_actorder else None
    groups = {k: g.model_copy(update={"weights": g.weights.replace(actorder=order)}) for k, g in groups.items()}
    return cls(config_groups=groups, **({"equalize": fold} if cls is Realign else {}))


def with_choices(recipe: Recipe, model: nn.Module, options: Options) -> Recipe:
    """The recipe as the options change it. A size target makes its own; see `allocation`."""
    recipe, ignored = copy.deepcopy(recipe), ignored_layers(model, options.ignore or ())
    if options.method is not None:
        if recipe.preset is None:
            raise RecipeError("--method (method) is for presets, and the recipe names its own; leave one of them out.")
        recipe.modifiers = method_modifiers(options.method, recipe.quantizers[0].config_groups)
    apply_fold(recipe.modifiers, options.fold)
    for modifier in recipe.quantizers:
        modifier.ignore += ignored
    bits = options.embedding_bits
    if options.runtime == "llama.cpp" and recipe.preset:
        bits = bits or 8
        (modifier,) = recipe.quantizers
        for group in modifier.config_groups.values():
            if group.fit_group_size:
                group.weights, group.fit_group_size = group.weights.replace(group_size=32), False
    if bits is not None:
        vocabulary = Vocabulary.of(model, options.runtime, ignored)
        if not vocabulary.shared and options.embedding_bits:
            raise nothing_to_pack(model, options.runtime)
        names = [name for names in vocabulary.shared for name in names]
        recipe.modifiers += vocabulary.modifiers(
            options.method, {name: _usual_grid(model, vocabulary, name, bits, options.runtime) for name in names}
        )
    return recipe


def nothing_to_pack(model: nn.Module, runtime: str | None) -> RecipeError:
    reader = f" that {runtime} reads packed" if runtime else ""
    return RecipeError(
        f"{type(model).__name__} has no embedding or head{reader}, or they are ignored. Leave out --embedding-bits."
    )


def vocabulary_grids(
    model: nn.Module, vocabulary: Vocabulary, name: str, bits: int | None, runtime: str | None
) -> list[QuantArgs]:
    """The grids that a table or the head can have, of that width if one is given."""
    found = size_grids.grids(runtime, vocabulary.role(name), matrix(model.get_submodule(name)).shape[1])
    if bits is not None and bits not in (widths := sorted({args.num_bits for args in found})):
        remedy = f"use {' or '.join(map(str, widths))}" if widths else "leave it out"
        raise RecipeError(f"{runtime} cannot read {name} with --embedding-bits {bits}; {remedy}.")
    return [args for args in found if bits in (None, args.num_bits)]


def _usual_grid(model: nn.Module, vocabulary: Vocabulary, name: str, bits: int, runtime: str | None) -> QuantArgs:
    order = [*PREFERRED_SIZES, None]
    found = vocabulary_grids(model, vocabulary, name, bits, runtime)
    usual = [args for args in found if args.symmetric and args.group_size in order]
    return min(usual or found, key=lambda args: order.index(args.group_size) if usual else 0)
