"""The names and forms that a model's tensors have in a checkpoint."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import FLOATS, Stored, largest_weight_dtype, same_bits
from hf_quant_plugin.errors import HfQuantError
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.modeling.names import DiskNames
from hf_quant_plugin.modeling.ties import shared_packed_layers
from hf_quant_plugin.nn.experts import Expert
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.write.saving.model_config import declared_dtype

#: Small blocks are converted together up to this size, since each conversion takes a pass over the whole model.
_PART_BYTES = 64 << 20


def _omitted_keys(model: PreTrainedModel) -> set[str]:
    """The keys of `state_dict()` that a checkpoint leaves out, since loading ties or rebuilds them."""
    omitted = {*model.all_tied_weights_keys, *(model._keys_to_ignore_on_save or ())}
    for name in shared_packed_layers(model):
        stored = model.get_submodule(name).stored_tensors()
        # The stock loader would tie one-byte codes, which are named `weight`, and leave their scales uninitialised.
        if "weight_packed" in stored:
            omitted.update(f"{name}.{leaf}" for leaf in stored)
    return omitted


class StoredKeys:
    """The conversion of a model's `state_dict()` into the tensors of a checkpoint, one block at a time.

    A tensor that loading cast to the model's dtype, such as a router's float32 bias, is written as `source` has it,
    unless it has changed. If `values` is False nothing is read, and such a tensor is taken to be unchanged.
    """

    def __init__(self, state: LazyState, source: CheckpointSource | None, values: bool = True) -> None:
        model = state.model
        omitted = _omitted_keys(model)
        self._state = state
        self._names = DiskNames(model)
        self._keys = [key for key in state.tensors if key not in omitted]
        self._modules = modules = dict(model.named_modules(remove_duplicate=False))
        self._packed = {name for name, module in modules.items() if isinstance(module, PackedModule)}
        self._routed = {name for name in modules if isinstance(modules.get(name.rpartition(".")[0]), Expert)}
        # Projections that dense checkpoints fuse cannot be joined again once some of them are packed.
        self._stores_unfused = any(self._names.is_converted(name) for name in self._packed - self._routed)
        self._originals = {
            key: stored
            for key, stored in self._cast_on_loading(source).items()
            if not values or same_bits(stored.read().to(state.tensors[key].dtype), state.read(key))
        }

    def _cast_on_loading(self, source: CheckpointSource | None) -> dict[str, Stored]:
        """The source's tensors that have another float dtype in the model, by their keys in the model."""
        try:
            stored = source.tensors() if source is not None and source.is_downloaded else {}
        except HfQuantError:
            return {}
        if not (source and stored):
            return {}
        # If the whole model was cast, the user meant that, so no tensor goes back.
        dtype = largest_weight_dtype(stored)
        if self._state.model.dtype != dtype or declared_dtype(source.raw_config) not in (None, dtype):
            return {}
        found = {}
        for key in self._keys:
            held = self._state.tensors[key]
            if (original := stored.get(self._names.of(key))) is None:
                continue
            is_cast = original.dtype != held.dtype and {original.dtype, held.dtype} <= set(FLOATS)
            if is_cast and original.shape == held.shape and not self._is_packed_tensor(key):
                found[key] = original
        return found

    def _is_packed_tensor(self, key: str) -> bool:
        path, _, leaf = key.rpartition(".")
        return path in self._packed and leaf != "bias"

    def placeholders(self) -> dict[str, Tensor]:
        """A tensor on the meta device for each tensor of the checkpoint, by its stored name."""
        tensors = {key: torch.empty_like(self._state.tensors[key], device="meta") for key in self._keys}
        return self._as_stored(tensors | {key: stored.placeholder() for key, stored in self._originals.items()})

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor of the checkpoint with its stored name. Only one batch is in memory at a time."""
        for keys in self._batches():
            read = {
                key: self._originals[key].read() if key in self._originals else self._state.read(key) for key in keys
            }
            stored = self._as_stored(read)
            del read
            while stored:
                yield stored.popitem()

    def _as_stored(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A part of the `state_dict()` under the names and in the shapes that the checkpoint has."""
        names = self._names
        stored, ordinary = {}, {}
        for key, tensor in state.items():
            path, _, leaf = key.rpartition(".")
            sibling = (
                self._stores_unfused and isinstance(self._modules.get(path), nn.Linear) and names.is_converted(path)
            )
            if path in self._routed or self._is_packed_tensor(key) or (sibling and not names.would_convert(key)):
                stored[f"{names.of(path)}.{leaf}"] = tensor
            else:
                ordinary[key] = tensor
        return stored | revert_weight_conversion(self._state.model, ordinary)

    def _batches(self) -> Iterator[list[str]]:
        """Yield the keys in batches. Tensors that are merged on disk share a batch."""
        blocks = find_blocks(self._state.model)
        units: dict[str, list[str]] = {}
        for key in self._keys:
            module = key.rpartition(".")[0]
            block = next((outer for outer in ancestors(module) if outer in blocks), None)
            # Outside the blocks, all the modules that transformers converts on saving share one unit.
            unit = "" if self._names.is_converted(module) else module
            units.setdefault(block or unit, []).append(key)
        part: list[str] = []
        size = 0
        for keys in units.values():
            more = sum(self._state.tensors[key].nbytes for key in keys)
            if part and size + more > _PART_BYTES:
                yield part
                part, size = [], 0
            part += keys
            size += more
        yield part
