"""A recipe resolved against a model: which layer gets what. It needs shapes only, so it runs before any work."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.formats.storage import stored_bytes
from hf_quant_plugin.make.algorithms.modifier import Modifier, Quantizer, Smoothing
from hf_quant_plugin.make.algorithms.observers import IMATRIX_OBSERVERS
from hf_quant_plugin.make.recipes.index import ModuleIndex
from hf_quant_plugin.make.recipes.recipe import Recipe
from hf_quant_plugin.make.recipes.rotations import Rotated
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.utils.wording import some


@dataclass(eq=False)
class Layer:
    """One weight to be quantized."""

    #: Every module that holds this weight.
    names: list[str]
    shape: tuple[int, int]  # N, K
    dtype: torch.dtype
    scheme: Scheme
    modifier: Quantizer
    #: The layers that a server fuses with this one, itself included.
    fused: list["Layer"] = field(default_factory=list, repr=False)
    #: Those of `names` that look rows up.
    tables: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def linears(self) -> list[str]:
        """Those of `names` that multiply."""
        return [name for name in self.names if name not in self.tables]

    @property
    def rows_at_once(self) -> int:
        """How many rows an algorithm gets. Only tables and heads have more; each slice factors H again."""
        return max(8 * self.shape[1], 8192)

    @property
    def nbytes(self) -> int:
        return stored_bytes(self.scheme, *self.shape, self.dtype)

    @property
    def has_static_inputs(self) -> bool:
        inputs = self.scheme.input_activations
        return inputs is not None and inputs.dynamic is not True

    @property
    def needs_inputs(self) -> bool:
        """Whether quantizing it needs calibration data."""
        weighted = self.scheme.weights.observer in IMATRIX_OBSERVERS
        return bool(self.linears) and (bool(self.modifier.needs.statistics) or weighted or self.has_static_inputs)


@dataclass
class Selection:
    """The folds that a modifier may use."""

    modifier: Modifier
    smoothing: Smoothing
    ignored: set[str]
    #: Each mapped smooth layer, and its balance layers in the same block. None: all that the data flow shows.
    mapped: dict[str, set[str]] | None


def select_folds(modifier: Modifier, smoothing: Smoothing, model: nn.Module, index: ModuleIndex) -> Selection:
    mappings, ignored = smoothing.mappings, set(index.select(modifier.ignore))
    if mappings is None:
        return Selection(modifier, smoothing, ignored, None)
    entries = [entry for mapping in mappings for entry in (mapping.smooth_layer, *mapping.balance_layers)]
    blocks = find_blocks(model)
    # Entry, then the enclosing block or expert.
    hits: dict[str, dict[str, set[str]]] = {entry: {} for entry in entries}
    for name, matches in index.select(entries).items():
        for entry in matches:
            hits[entry].setdefault(next((a for a in ancestors(name) if a in blocks), ""), set()).add(name)
    if missing := [entry for entry in entries if not hits[entry]]:
        raise index.unmatched(missing[0], f"{modifier.name}: the mapping entry")
    mapped: dict[str, set[str]] = {}
    for mapping in mappings:
        paired = False
        for block, smooth_layers in hits[mapping.smooth_layer].items():
            if listed := {name for entry in mapping.balance_layers for name in hits[entry].get(block, ())}:
                paired = True
                for name in smooth_layers:
                    mapped[name] = mapped[name] | listed if name in mapped else listed
        if not paired:
            raise RecipeError(
                f"{modifier.name}: {mapping.smooth_layer!r} never shares a block with {some(mapping.balance_layers)}, "
                "so no scale can move between them. Correct the mapping, or leave mappings out."
            )
    return Selection(modifier, smoothing, ignored, mapped)


@dataclass(frozen=True, eq=False)
class FusedSet:
    """Layers that get one grid, and the grids that a size target may give them."""

    names: tuple[str, ...]
    grids: tuple[QuantArgs, ...]


#: What each grid is predicted to add to the KL.
Losses = Mapping[FusedSet, Mapping[QuantArgs, float]]


class Allocator(Protocol):
    sets: list[FusedSet]

    def choose(self, measured: Losses) -> "Plan": ...


@dataclass
class Plan:
    #: With group sizes and skipped layers written out, so that it reproduces the run.
    recipe: Recipe
    #: By the name of each module that gets packed. Modules that share a weight share a Layer.
    layers: dict[str, Layer]
    groups: list[tuple[list[str], Scheme]]
    kv_cache_scheme: QuantArgs | None
    #: In the order in which they run, which is before any quantization.
    selections: list[Selection]
    dense: list[str]
    notes: list[str]
    fallbacks: list[str]
    #: These run first of all.
    rotations: list[Rotated] = field(default_factory=list)
    #: Set while the schemes are a guess for a size target. It gives the real plan, once sensitivities are measured.
    allocation: Allocator | None = None

    def __post_init__(self) -> None:
        self.notes += [f"{modifier.name}: {note}" for modifier in self.recipe.modifiers for note in modifier.notes()]

    @property
    def weights(self) -> list[Layer]:
        return list(dict.fromkeys(self.layers.values()))

    @property
    def ignore(self) -> list[str]:
        """What the recipe's quantizers were told to skip."""
        return [entry for m in self.recipe.quantizers for entry in m.ignore]

    @property
    def untied(self) -> set[str]:
        """The layers that no longer share their weight with an embedding."""
        packed = (name for layer in self.weights if not layer.tables for name in layer.names)
        return {*packed, *(rotated.head for rotated in self.rotations if rotated.head)}

    @property
    def tuners(self) -> list[tuple[Modifier, list[Layer]]]:
        """Each modifier with block scope, and the layers that it may tune: its own, or those of earlier quantizers."""
        found = []
        for index, modifier in enumerate(self.recipe.modifiers):
            if modifier.needs.scope == "block":
                owners = [modifier] if isinstance(modifier, Quantizer) else self.recipe.modifiers[:index]
                layers = [w for w in self.weights if not w.tables and any(w.modifier is owner for owner in owners)]
                found.append((modifier, layers))
        return found

    @property
    def needs_dense_model(self) -> bool:
        """Whether each batch goes through the dense model as well as the quantized one."""
        is_teacher = any(modifier.needs.teacher == "model" for modifier, _ in self.tuners)
        return is_teacher or any(layer.modifier.needs.drift for layer in self.weights)

    @property
    def needs_data(self) -> bool:
        if self.selections or self.kv_cache_scheme or self.tuners or self.allocation:
            return True
        return any(layer.needs_inputs for layer in self.weights)

    def describe(self) -> str:
        lines = [f"Rotate with {rotated.modifier.name}." for rotated in self.rotations]
        if self.allocation:
            lines.append("Measure each layer's sensitivity, and choose its grid. Those below are a guess of that size.")
        for selection in self.selections:
            verb = "Balance" if selection.smoothing.layers == "own" else "Smooth"
            where = f"at {len(selection.mapped)} mapped layers" if selection.mapped else "found from the data flow"
            lines.append(f"{verb} with {selection.modifier.name}: folds {where}.")
        kinds: dict[tuple[str, str], list[Layer]] = {}
        for layer in self.weights:
            kinds.setdefault((layer.modifier.name, str(layer.scheme)), []).append(layer)
        for (method, scheme), layers in kinds.items():
            leaves = Counter(layer.name.rpartition(".")[2] for layer in layers)
            size = sum(layer.shape[0] * layer.shape[1] for layer in layers)
            listed = some((f"{count} {leaf}" for leaf, count in leaves.items()), 12)
            lines.append(f"Quantize {len(layers):,} layers, {size:,} weights, to {scheme} with {method}: {listed}.")
        lines += [f"Tune the quantized layers of each block with {modifier.name}." for modifier, _ in self.tuners]
        if self.kv_cache_scheme:
            lines.append(f"Round the key-value cache to {self.kv_cache_scheme}.")
        if self.dense:
            lines.append(f"Leave dense: {some(self.dense)}.")
        lines.append("Needs calibration data." if self.needs_data else "Needs no calibration data.")
        return "\n".join(lines + [f"Note: {note}" for note in self.notes] + [f"Fallback: {f}" for f in self.fallbacks])
