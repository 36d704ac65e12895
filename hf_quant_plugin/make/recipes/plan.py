"""The Plan: a recipe resolved against a model, which says what each layer gets.

A plan needs only shapes, so it is made before any work starts.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from hf_quant_plugin.checkpoint.report import method_title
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
    """One weight matrix that is to be quantized, with its scheme and its quantizer."""

    #: The names of all the modules that hold this weight.
    names: list[str]
    #: The numbers of outputs and of inputs, `(N, K)`.
    shape: tuple[int, int]
    dtype: torch.dtype
    scheme: Scheme
    modifier: Quantizer
    #: The layers that a server fuses with this one, itself included.
    fused: list["Layer"] = field(default_factory=list, repr=False)
    #: Those of `names` that are embedding tables.
    tables: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name of the first module that holds the weight."""
        return self.names[0]

    @property
    def linears(self) -> list[str]:
        """The names of the modules that use the weight as a Linear, and not as an embedding table."""
        return [name for name in self.names if name not in self.tables]

    @property
    def rows_at_once(self) -> int:
        """The most rows of the weight that an algorithm is given in one call.

        Only tables and heads have more rows. The limit is a multiple of 32, as `join_rows` needs.
        """
        return max(4 * self.shape[1] // 32 * 32, 8192)

    @property
    def nbytes(self) -> int:
        """The size of the layer's stored tensors once it is quantized."""
        return stored_bytes(self.scheme, *self.shape, self.dtype)

    @property
    def needs_inputs(self) -> bool:
        """Whether quantizing the layer needs calibration data."""
        weighted = self.scheme.weights.observer in IMATRIX_OBSERVERS
        return bool(self.linears) and (
            bool(self.modifier.needs.statistics) or weighted or self.scheme.has_static_inputs
        )


@dataclass
class Selection:
    """The places at which one smoothing modifier may fold scales into the weights."""

    modifier: Modifier
    smoothing: Smoothing
    ignored: set[str]
    #: Each smooth layer that the recipe maps, with its balance layers in the same block. If this is None, every fold
    #: that the data flow shows may be used.
    mapped: dict[str, set[str]] | None


def select_folds(modifier: Modifier, smoothing: Smoothing, model: nn.Module, index: ModuleIndex) -> Selection:
    """The Selection of a smoothing modifier: its `mappings` and its `ignore` list, resolved to the model's modules."""
    mappings = smoothing.mappings
    ignored = set(index.select(modifier.ignore))
    if mappings is None:
        return Selection(modifier, smoothing, ignored, None)
    entries = [entry for mapping in mappings for entry in (mapping.smooth_layer, *mapping.balance_layers)]
    blocks = find_blocks(model)
    # These are the modules that each entry matches, by their enclosing block or expert.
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
    """A set of layers that must share one grid, and the grids that a size target may give them."""

    names: tuple[str, ...]
    grids: tuple[QuantArgs, ...]


#: For each fused set, the KL divergence that each of its grids is predicted to add.
Losses = Mapping[FusedSet, Mapping[QuantArgs, float]]


class Allocator(Protocol):
    """The search for a size target, as calibration sees it: the sets to measure, and the choice that follows."""

    sets: list[FusedSet]

    def choose(self, measured: Losses) -> "Plan":
        """The plan that meets the size target with the least loss, given the measured losses."""


@dataclass
class Plan:
    """A recipe resolved against one model: the scheme and the algorithm of each layer, and the steps before them."""

    #: The recipe, with its group sizes and skipped layers written out so that it reproduces the run.
    recipe: Recipe
    #: The Layer of each module that gets packed, by the module's name. Modules that share a weight share a Layer.
    layers: dict[str, Layer]
    #: The targets and the scheme of each config group.
    groups: list[tuple[list[str], Scheme]]
    kv_cache_scheme: QuantArgs | None
    #: The folds of each smoothing modifier, in the order in which they run, which is before any quantization.
    selections: list[Selection]
    #: The names of the Linears that stay dense.
    dense: list[str]
    notes: list[str]
    fallbacks: list[str]
    #: The rotations, which run before everything else.
    rotations: list[Rotated] = field(default_factory=list)
    #: This is set while the schemes are only a guess for a size target. It gives the real plan once the layers'
    #: sensitivities are measured.
    allocation: Allocator | None = None

    def __post_init__(self) -> None:
        self.notes += [f"{modifier.name}: {note}" for modifier in self.recipe.modifiers for note in modifier.notes()]

    @property
    def weights(self) -> list[Layer]:
        """The Layers to quantize, each once, even where several modules share it."""
        return list(dict.fromkeys(self.layers.values()))

    @property
    def ignore(self) -> list[str]:
        """The `ignore` entries of all the recipe's quantizers."""
        return [entry for m in self.recipe.quantizers for entry in m.ignore]

    @property
    def untied(self) -> set[str]:
        """The names of the layers that will not share their weight with an embedding after the run."""
        packed = (name for layer in self.weights if not layer.tables for name in layer.names)
        return {*packed, *(rotated.head for rotated in self.rotations if rotated.head)}

    @property
    def tuners(self) -> list[tuple[Modifier, list[Layer]]]:
        """The modifiers that tune whole blocks, each with the layers it may tune: its own, or earlier quantizers'."""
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
        """Whether any step of the plan needs calibration data."""
        if self.selections or self.kv_cache_scheme or self.tuners or self.allocation:
            return True
        return any(layer.needs_inputs for layer in self.weights)

    def describe(self) -> str:
        """The plan as text for a dry run, with a line for each step, note and fallback."""
        lines = [f"Rotate with {rotated.modifier.title}." for rotated in self.rotations]
        if self.allocation:
            lines.append("Measure each layer's sensitivity, and choose its grid. Those below are a guess of that size.")
        for selection in self.selections:
            verb = "Balance" if selection.smoothing.layers == "own" else "Smooth"
            where = f"at {len(selection.mapped)} mapped layers" if selection.mapped else "found from the data flow"
            lines.append(f"{verb} with {selection.modifier.title}: folds {where}.")
        kinds: dict[tuple[str, str], list[Layer]] = {}
        for layer in self.weights:
            kinds.setdefault((method_title(layer.modifier.name), str(layer.scheme)), []).append(layer)
        for (method, scheme), layers in kinds.items():
            leaves = Counter(layer.name.rpartition(".")[2] for layer in layers)
            size = sum(layer.shape[0] * layer.shape[1] for layer in layers)
            listed = some((f"{count} {leaf}" for leaf, count in leaves.items()), 12)
            lines.append(f"Quantize {len(layers):,} layers, {size:,} weights, to {scheme} with {method}: {listed}.")
        lines += [f"Tune the quantized layers of each block with {modifier.title}." for modifier, _ in self.tuners]
        if self.kv_cache_scheme:
            lines.append(f"Round the key-value cache to {self.kv_cache_scheme}.")
        if self.dense:
            lines.append(f"Leave dense: {some(self.dense)}.")
        lines.append("Needs calibration data." if self.needs_data else "Needs no calibration data.")
        return "\n".join(lines + [f"Note: {note}" for note in self.notes] + [f"Fallback: {f}" for f in self.fallbacks])
