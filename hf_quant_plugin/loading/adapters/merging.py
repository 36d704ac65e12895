"""Merging an adapter into its base one layer at a time, as the weights are read. PEFT does the arithmetic.

If the adapter was trained on a model with other folded scales, each weight is moved to those scales, merged, and moved
back. That is right for every type of adapter.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.loading.adapters.fold_factors import Factors, factors_between
from hf_quant_plugin.loading.adapters.outline import Outline
from hf_quant_plugin.loading.adapters.trained_on import folds_of_adapter
from hf_quant_plugin.loading.meta_model import replace_tensor
from hf_quant_plugin.modeling.ties import declared_ties, differ
from hf_quant_plugin.nn.experts import SplitExperts
from hf_quant_plugin.nn.linear import is_conv1d


def merge_adapter(model: PreTrainedModel, tensors: dict[str, Stored], source: AdapterSource, values: bool) -> None:
    """Replace the entries of `tensors` that an adapter changes by merged ones, which are computed when they are read.

    `model` is the base, on the meta device and with its experts split. It takes over the buffers that the adapter has
    saved. If `values` is false, no tensor of the base is read.
    """
    merger = _Merger(model, dict(tensors), source)
    # A module that the model holds under several names is merged under all of them.
    by_owner = {_owner(model, name): stored for name, stored in merger.changed.items()}
    for name, _ in model.named_parameters(remove_duplicate=False):
        if (owner := _owner(model, name)) in by_owner:
            tensors[name] = by_owner[owner]
    if values:
        _replace_buffers(model, tensors, merger.outline)
        _untie(model, tensors, {model.get_parameter(name) for name in merger.changed})


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor `name`, and the tensor's name within that module."""
    path, _, leaf = name.rpartition(".")
    return model.get_submodule(path), leaf


def _replace_buffers(model: nn.Module, tensors: dict[str, Stored], outline: Outline) -> None:
    """Take over the buffers that the adapter has saved, such as the statistics of a retrained BatchNorm."""
    for path, layer in outline.names.items():
        for leaf, own in list(model.get_submodule(layer).named_buffers(recurse=False)):
            if (saved := outline.saved_tensor(path, leaf)) is not None:
                name = f"{layer}.{leaf}".lstrip(".")
                replace_tensor(model, name, saved.to(own.dtype))
                tensors[name] = Stored.of(saved)


def _untie(model: PreTrainedModel, tensors: dict[str, Stored], changed: set[nn.Parameter]) -> None:
    """Give a tied tensor a Parameter of its own, if the adapter has made it differ from the one that it is tied to."""
    # The ties are noted first, so that the saved config drops one that is undone here. Servers go by that flag alone.
    declared_ties(model)
    ties = model.all_tied_weights_keys
    groups: dict[Tensor, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if parameter in changed:
            groups.setdefault(parameter, []).append(name)
    for shared, names in groups.items():
        first, *others = sorted(names, key=ties.__contains__)
        for name in others:
            if tensors[name] is not tensors[first] and differ(tensors[first].read().float(), tensors[name].read()):
                replace_tensor(model, name, torch.empty_like(shared))
                ties.pop(name, None)


@dataclass(frozen=True)
class _Piece:
    """A tensor of the base, and where it lies in a Parameter of the outline: the whole of it, or one expert's part."""

    layer: str
    leaf: str
    is_conv1d: bool = False
    #: A function that selects this tensor's part from the outline's Parameter.
    view: Callable[[Tensor], Tensor] = lambda whole: whole

    @property
    def name(self) -> str:
        """The tensor's key in the base's `state_dict()`."""
        return f"{self.layer}.{self.leaf}".lstrip(".")

    def rescale(self, tensor: Tensor, factors: dict[str, Factors]) -> Tensor:
        """The values `tensor` of this piece, multiplied by the factors of its layer, if that has any."""
        if self.layer not in factors or self.leaf not in ("weight", "bias"):
            return tensor
        return factors[self.layer].rescale(self.leaf, tensor, self.is_conv1d)


def _pieces(module: nn.Module, name: str, leaf: str) -> list[_Piece]:
    """Return the tensors that make up a Parameter of the base's module `name`, once its experts are fused."""
    if not isinstance(module, SplitExperts) or leaf in module._parameters:
        return [_Piece(name, leaf, is_conv1d(module))]
    projections = module.layout[leaf.removesuffix("_bias")]
    kind = "bias" if leaf.endswith("_bias") else "weight"

    def view(index: int, part: int, whole: Tensor) -> Tensor:
        return module._parts(whole[index], len(projections))[part]

    return [
        _Piece(f"{name}.{index}.{projection}", kind, view=partial(view, index, part))
        for index in range(len(module))
        for part, projection in enumerate(projections)
    ]


class _Merger:
    """The calculator of an adapter's merged tensors, one of PEFT's wrappers at a time.

    `stored` holds the tensors of the base. The model may be changed after the merger has been made.
    """

    def __init__(self, model: PreTrainedModel, stored: dict[str, Stored], source: AdapterSource) -> None:
        self._stored = stored
        self.outline = outline = Outline(model, source)
        own = source.base.folds()
        trained = folds_of_adapter(source.adapter, source.base)
        self._to_trained: dict[str, Factors] = {}
        self._to_base: dict[str, Factors] = {}
        if not own.is_same_as(trained):
            self._to_trained = factors_between(model, own, trained)
            self._to_base = factors_between(model, trained, own)
        #: The paths and leaves of the Parameters inside each of PEFT's outermost wrappers.
        self._wrapped: dict[str, list[tuple[str, str]]] = {}
        #: The base's tensors that make up each Parameter of the outline, by the Parameter's path and leaf.
        self._pieces: dict[tuple[str, str], list[_Piece]] = {}
        #: The base's Parameters that the adapter may change, each to be merged when it is read.
        self.changed: dict[str, Stored] = {}
        for path, name in outline.names.items():
            wrapper = outline.wrapper_of(path)
            for leaf in outline.stand_ins[path]:
                if wrapper is not None:
                    self._wrapped.setdefault(wrapper, []).append((path, leaf))
                elif outline.saved_tensor(path, leaf) is None:
                    continue
                self._pieces[path, leaf] = _pieces(model.get_submodule(name), name, leaf)
                for piece in self._pieces[path, leaf]:
                    shape = model.get_parameter(piece.name).shape
                    read = partial(self._read, wrapper, path, leaf, piece)
                    self.changed[piece.name] = Stored.computed(tuple(shape), torch.float32, read)
        self._merged = lru_cache(2)(self._merge_wrapper)

    @torch.no_grad()
    def _merge_wrapper(self, wrapper: str) -> nn.Module:
        """The module inside the wrapper at the path `wrapper`, with the base's weights read and the adapter merged."""
        values = {}
        for path, leaf in self._wrapped[wrapper]:
            stand_in = self.outline.stand_ins[path][leaf]
            whole = torch.empty(stand_in.shape, dtype=torch.float32, device="cpu")
            for piece in self._pieces[path, leaf]:
                piece.view(whole).copy_(piece.rescale(self._stored[piece.name].read(), self._to_trained))
            values[id(stand_in)] = nn.Parameter(whole, requires_grad=False)
        return _merge(copy.deepcopy(self.outline.tree.get_submodule(wrapper), values))

    def _read(self, wrapper: str | None, path: str, leaf: str, piece: _Piece) -> Tensor:
        """The merged values of one tensor of the base, in the base's own folded scales."""
        if wrapper is None:  # The adapter has replaced the tensor, as it does with trained biases.
            whole = self.outline.tree.get_submodule(path).get_parameter(leaf)
        else:
            whole = self._merged(wrapper).get_parameter(f"{path}.{leaf}".removeprefix(f"{wrapper}."))
        return piece.rescale(piece.view(whole.detach()), self._to_base).clone(memory_format=torch.contiguous_format)


def _merge(wrapper: Any) -> nn.Module:
    """Return the module inside one of PEFT's wrappers, with the adapter merged into it."""
    # A head that is tied to a table with trained tokens may have LoRA around those.
    if hasattr(type(inner := wrapper._modules.get("base_layer")), "adapter_state_dict"):
        wrapper.base_layer = _merge(inner)
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()
