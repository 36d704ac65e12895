"""The options that change a recipe: `method`, `ignore`, `embedding_bits`, `runtime` and `fold`."""

import copy
import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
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
from hf_quant_plugin.modeling.expert_names import target_for_all_experts
from hf_quant_plugin.modeling.fused import model_type_of
from hf_quant_plugin.write.runtimes.base import Role, Runtime
from hf_quant_plugin.write.runtimes.table import mixes


def options_for(recipe: Recipe, options: Options) -> Options:
    """The options with the runtime that the recipe implies, if it is a mix such as Q4_K_M."""
    if recipe.mix is None:
        return options
    runtime = mixes()[recipe.mix].runtime
    if options.runtime not in (None, runtime):
        raise RecipeError(f"{recipe.mix} is for {runtime}. Leave out --runtime, or give --size in place of the recipe.")
    if options.has_target:
        raise RecipeError(f"{recipe.mix} stands for a size. Leave it out, or leave out --size and --bits.")
    return options.replace(runtime=runtime)


def ignored_layers(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The modules with weights that the patterns of `--ignore` name, and those inside them.

    A pattern may be written as in a recipe, with wildcards, or as the end of a module's path.
    """
    index = ModuleIndex(model)
    found: list[str] = []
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
    """The token tables and the head of a model that may be packed for a runtime."""

    model: nn.Module
    runtime: Runtime
    tables: list[str]
    head: str | None
    #: For each stored matrix, the names of the modules that hold it. A tied head shares an entry with its table.
    matrices: list[list[str]]

    @classmethod
    def of(cls, model: nn.Module, runtime: Runtime, ignored: Sequence[str]) -> "Vocabulary":
        """The model's tables and head, less those whose matrix is ignored or must be dense in the runtime."""
        tables, head = token_tables(model), find_head(model)
        holders: dict[int, list[str]] = {}
        for name in filter(None, [*tables, head]):
            holders.setdefault(id(model.get_submodule(name).weight), []).append(name)
        dense = {*ignored, *runtime.dense_embeddings(tables, head, model_type_of(model))}
        matrices = [names for names in holders.values() if dense.isdisjoint(names)]
        kept = {name for names in matrices for name in names}
        return cls(model, runtime, [name for name in tables if name in kept], head if head in kept else None, matrices)

    @property
    def names(self) -> list[str]:
        """The names of all the tables and of the head."""
        return [name for names in self.matrices for name in names]

    def refuse_if_empty(self) -> None:
        """Raise if there is nothing for `embedding_bits` to pack."""
        if not self.matrices:
            raise RecipeError(
                f"{type(self.model).__name__} has no embedding or head that {self.runtime.name} reads packed, or they "
                "are ignored. Leave out --embedding-bits."
            )

    def role(self, name: str) -> Role:
        """How the module of this name uses its matrix: the head multiplies by it, and a table looks rows up."""
        return "linear" if name == self.head else "table"

    def grids(self, name: str, bits: int | None) -> list[QuantArgs]:
        """The grids that a table or the head can have in the runtime. `bits` keeps only those of that width."""
        found = self.runtime.grids(self.role(name), matrix(self.model.get_submodule(name)).shape[1])
        if bits is None:
            return found
        widths = sorted({args.num_bits for args in found})
        if bits not in widths:
            remedy = f"use {' or '.join(map(str, widths))}" if widths else "leave it out"
            raise RecipeError(f"{self.runtime.name} cannot read {name} with --embedding-bits {bits}; {remedy}.")
        return [args for args in found if args.num_bits == bits]

    def usual_grid(self, name: str, bits: int) -> QuantArgs:
        """The grid that `embedding_bits` gives a module: if possible, symmetric integers in large groups."""
        found = self.grids(name, bits)
        for size in (*PREFERRED_SIZES, None):
            for args in found:
                if args.grid.is_portable and args.symmetric and args.group_size == size:
                    return args
        return found[0]

    def modifiers(self, method: str | None, grids: Mapping[str, QuantArgs]) -> list[Modifier]:
        """The quantizers that give the tables and the head their `grids`.

        Layers that share a weight stay tied if they have the same modifier and scheme. So the head gets a modifier of
        its own where the runtime needs it stored apart.
        """
        head = [self.head] if self.head else []
        parts = [self.tables, head] if self.runtime.stores_head_apart else [self.tables + head]
        chosen = ({name: grids[name] for name in names if name in grids} for names in parts)
        return [_quantizer(method, groups_of(part), fold=False) for part in chosen if part]


def groups_of(grids: Mapping[str, QuantArgs]) -> dict[str, RecipeGroup]:
    """The config groups that give each layer its grid, one for each grid. A projection's experts must share one."""
    targets: dict[QuantArgs, dict[str, None]] = {}
    for name, args in grids.items():
        targets.setdefault(args, {})[target_for_all_experts(name)] = None
    return {
        f"group_{i}": RecipeGroup(targets=list(names), weights=args) for i, (args, names) in enumerate(targets.items())
    }


def rounds_without_data(options: Options, schemes: Iterable[Scheme]) -> bool:
    """Whether a preset or a size with these schemes rounds to nearest by default, and so reads no data.

    It does for 8-bit integers in groups with dense inputs, where calibration gains less than 0.002 of KL. An option
    that asks for a method, for data or for folds is followed.
    """
    if options.method or options.fold or options.dataset is not None or options.num_samples is not None:
        return False
    return all(
        scheme.input_activations is None
        and (scheme.weights.type, scheme.weights.num_bits) == ("int", 8)
        and scheme.weights.group_size
        for scheme in schemes
    )


def method_modifiers(method: str | None, groups: Mapping[str, RecipeGroup], fold: bool | None = None) -> list[Modifier]:
    """The modifiers that a `--method` stands for, with the quantizer of `groups` last."""
    if fold is None:
        fold = any(gains_much(group.weights, group.input_activations) for group in groups.values())
    return [*(MODIFIERS[name]() for name in METHODS[method or "realign"][:-1]), _quantizer(method, groups, fold)]


def apply_fold(modifiers: Sequence[Modifier], fold: bool | None) -> None:
    """Apply the `fold` option to the modifiers, or raise if they cannot do as it says."""
    if fold is None or not modifiers:
        return
    optional = [modifier for modifier in modifiers if isinstance(modifier, Realign)]
    for modifier in optional:
        modifier.equalize = fold
    others = (modifier for modifier in modifiers if not isinstance(modifier, Realign))
    folding = [other for other in others if other.needs.rotation or getattr(other.needs.smoothing, "folded", False)]
    if folding and not fold:
        raise RecipeError(
            f"{folding[0].title} works by folding, which --no-fold (fold=False) forbids. Leave that out, or choose "
            "another --method (method) or recipe."
        )
    if fold and not (optional or folding):
        raise RecipeError(
            "--fold (fold=True) has no effect, since the method folds no scales. Leave it out, or use a preset with "
            "--method realign."
        )


def _quantizer(method: str | None, groups: Mapping[str, RecipeGroup], fold: bool) -> Quantizer:
    """The quantizer of a `--method` for these config groups."""
    cls: Any = MODIFIERS[METHODS[method or "realign"][-1]]
    order = "weight" if cls.takes_actorder else None
    groups = {k: g.model_copy(update={"weights": g.weights.replace(actorder=order)}) for k, g in groups.items()}
    return cls(config_groups=groups, **({"equalize": fold} if cls is Realign else {}))


def with_choices(recipe: Recipe, model: nn.Module, options: Options, runtime: Runtime) -> Recipe:
    """A copy of a recipe with the options and the runtime's preferences applied. `allocation` handles a size target."""
    recipe = copy.deepcopy(recipe)
    ignored = ignored_layers(model, options.ignore or ())
    method = options.method
    if recipe.preset is None:
        if method is not None:
            raise RecipeError("--method (method) is for presets, and the recipe names its own; leave one of them out.")
    else:
        groups = recipe.quantizers[0].config_groups
        is_exact_enough = rounds_without_data(options, (group.scheme for group in groups.values()))
        if is_exact_enough and options.embedding_bits in (None, 8) and options.group_size != -1:
            method = "rtn"
        if method is not None:
            recipe.modifiers = method_modifiers(method, groups)
    apply_fold(recipe.modifiers, options.fold)
    for modifier in recipe.quantizers:
        modifier.ignore += ignored
    bits = options.embedding_bits
    if recipe.preset:
        bits = bits or runtime.preset_embedding_bits
        if runtime.preset_group_size is not None:
            _fix_group_size(recipe, runtime.preset_group_size)
    if bits is not None:
        vocabulary = Vocabulary.of(model, runtime, ignored)
        if options.embedding_bits:
            vocabulary.refuse_if_empty()
        grids = {name: vocabulary.usual_grid(name, bits) for name in vocabulary.names}
        recipe.modifiers += vocabulary.modifiers(method, grids)
    return recipe


def _fix_group_size(preset: Recipe, size: int) -> None:
    """Give this size to the groups of a preset that would otherwise fit their size to the model."""
    (modifier,) = preset.quantizers
    for group in modifier.config_groups.values():
        if group.fit_group_size:
            group.weights = group.weights.replace(group_size=size)
            group.fit_group_size = False
