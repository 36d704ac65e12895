"""Opening a checkpoint so that only the block in use takes memory."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.readers.protocol import StoredLayer
from hf_quant_plugin.checkpoint.readers.registry import Settings
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import Stored
from hf_quant_plugin.checkpoint.unused import worth_keeping
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
from hf_quant_plugin.loading.adapters.merging import merge_adapter
from hf_quant_plugin.loading.auto import load_source, refuse_undeclared
from hf_quant_plugin.loading.expanding import expanded_unused, expanded_weights
from hf_quant_plugin.loading.meta_model import attach, build_meta_model
from hf_quant_plugin.loading.placing import place
from hf_quant_plugin.loading.state import state_reader
from hf_quant_plugin.loading.weight_reader import FileWeightReader, Matched, match_tensors
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.nn.embedding import PackedEmbedding, packed_like
from hf_quant_plugin.nn.experts import split_experts
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache
from hf_quant_plugin.utils.modules import override_forward
from hf_quant_plugin.utils.process import require_supported_transformers


@dataclass
class StreamedModel:
    """A meta model, in eval mode and with its experts split, and the reader of its Parameters; or a whole model."""

    model: Any
    weights: FileWeightReader | None = None
    #: The stored tensors that the model has no place for, and that servers may use.
    unused: dict[str, Stored] = field(default_factory=dict)
    #: The packed layers of a quantized checkpoint. They hold tensors only while their block runs.
    layers: dict[str, StoredLayer] = field(default_factory=dict)
    #: The quantized modules that are read as floats.
    expanded: list[str] = field(default_factory=list)

    def stored_state(self) -> Callable[[str], Tensor]:
        """From a key of the loaded model's `state_dict()` to its values."""
        assert self.weights is not None
        return state_reader(self.model, self.weights.stored, self.layers, lambda name: self.layers[name].read()[1])


def open_dense(
    source: CheckpointSource, values: bool = True, like: Any = None, dtype: torch.dtype | None = None
) -> StreamedModel:
    """A dense checkpoint, or another maker's quantized one, whose layers are expanded as they are read.

    An adapter is merged into its base, which may be quantized in any format.

    Without `values`, no weight is downloaded or read, and buffers stay on the meta device.
    """
    require_supported_transformers()
    settings = _settings_to_expand(source)
    tensors = source.tensors() if values else source.headers()
    if settings is None:
        refuse_undeclared(source, tensors or ())
    model = build_meta_model(source, tensors, like, dtype)
    if tensors is None:
        split_experts(model)
        return StreamedModel(model)
    if settings is None:
        matched = match_tensors(model, tensors)
    else:
        matched = _match_expanded(model, settings, tensors if values or source.is_downloaded else _stand_ins(tensors))
    weights = attach(model, matched, source, values)
    if isinstance(source, AdapterSource):
        merge_adapter(model, weights.tensors, source, values)
    return StreamedModel(model, weights, worth_keeping(matched.unused))


def _settings_to_expand(source: CheckpointSource) -> Settings | None:
    """Return how a quantized checkpoint is stored, or None for a dense one. Raises if it is not to be expanded."""
    if not source.is_quantized:
        return None
    declared = source.declared
    if not isinstance(source, AdapterSource):
        if declared and declared.is_foreign and (settings := declared.settings()) is not None:
            return settings
        raise UnsupportedError(f"{source.name} is already quantized. Start from the dense model that it was made from.")
    detail = ""
    try:
        if declared and (settings := declared.settings()) is not None:
            return settings
    except UnsupportedError as error:
        detail = f" ({error})"
    raise UnsupportedError(
        f"The adapter's base, {source.base.name}, is quantized in a format that hf-quant cannot expand{detail}. "
        "Name the dense model that it was made from, with --base-model (base_model=...)."
    )


def _match_expanded(model: Any, settings: Settings, tensors: Mapping[str, Stored]) -> Matched:
    conversions = get_model_conversion_mapping(model)
    placement = place(model, settings, (), tensors, conversions)
    matched = match_tensors(model, placement.dense, conversions)
    matched.held |= expanded_weights(model, placement.layers)
    matched.unused = expanded_unused(placement.reader, matched.unused, model.dtype)
    return matched


def _stand_ins(headers: Mapping[str, Stored]) -> dict[str, Stored]:
    """Values that pass for those which `place` reads: biases that the model lacks, and the cache's scales."""
    fill = {name: torch.zeros if name.endswith("bias") else torch.ones for name in headers}
    return {name: Stored.computed(t.shape, t.dtype, partial(fill[name], t.shape)) for name, t in headers.items()}


def open_checkpoint(source: CheckpointSource, like: Any = None) -> StreamedModel | None:
    """A dense checkpoint, or one that stays packed. None for one that is the stock loader's.

    `like` is a model that was loaded from it; see `build_meta_model`.
    """
    if not source.is_quantized or isinstance(source, AdapterSource):
        return open_dense(source, like=like)
    if source.declared is None:
        return _open_packed(source, None, like)
    try:
        settings = source.declared.settings()
        return None if settings is None else _open_packed(source, settings, like)
    except StockFeatureError:
        return None


def _open_packed(source: CheckpointSource, settings: Settings | None, like: Any) -> StreamedModel:
    require_supported_transformers()
    tensors = source.tensors()
    model = build_meta_model(source, tensors, like)
    placement = place(model, settings, source.weight_files, tensors)
    for name, layer in placement.layers.items():
        packed = packed_like(model.get_submodule(name), layer.scheme, layer.placeholders)
        packed.set_tensors({})
        model.set_submodule(name, packed)
    matched = match_tensors(model, placement.dense)
    weights = attach(model, matched, source)
    for name, scales in placement.kv_scales.items():
        assert placement.reader.config.kv_cache_scheme is not None
        quantize_kv_cache(model.get_submodule(name), placement.reader.config.kv_cache_scheme, scales)
    _LayerLoader(model, placement.layers)
    if source.declared and source.declared.is_foreign:
        matched.unused = expanded_unused(placement.reader, matched.unused, model.dtype)
    return StreamedModel(model, weights, worth_keeping(matched.unused), placement.layers, placement.expanded)


def open_streamed(source: CheckpointSource) -> StreamedModel:
    """Any checkpoint, to be run. What cannot be read block by block is loaded whole."""
    opened = open_checkpoint(source)
    if opened is None or source.is_pickled:
        message = f"The format of {source.name} cannot be read block by block, so it is loaded whole."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return opened or StreamedModel(load_source(source))


class _LayerLoader:
    """Fills the packed layers of a block when it is called, and empties those of the block before."""

    def __init__(self, model: nn.Module, layers: dict[str, StoredLayer]) -> None:
        blocks = find_blocks(model)
        units: dict[str, dict[Any, StoredLayer]] = {}
        for name, layer in layers.items():
            if isinstance(table := model.get_submodule(name), PackedEmbedding):
                # Models read tables from anywhere. They stay mapped, so only the rows in use take memory.
                table.scheme, tensors = layer.read()
                table.set_tensors(tensors)
                continue
            unit = next((outer for outer in ancestors(name) if outer in blocks), name)
            units.setdefault(unit, {})[model.get_submodule(name)] = layer
        #: The last block, and the last layer outside the blocks.
        self._filled: dict[bool, dict[Any, StoredLayer]] = {True: {}, False: {}}
        for unit, members in units.items():
            module = model.get_submodule(unit)
            # A hook would run before the sequential pass has paused the batch at this block.
            override_forward(module, self._filling(module.forward, members, unit in blocks), ExitStack())

    def _filling(
        self, forward: Callable[..., Any], members: dict[Any, StoredLayer], is_block: bool
    ) -> Callable[..., Any]:
        @wraps(forward)
        def fill_and_call(*args: Any, **kwargs: Any) -> Any:
            if self._filled[is_block] is not members:
                device = next(value.device for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
                for packed in self._filled[is_block]:
                    packed.set_tensors({})
                for packed, layer in members.items():
                    packed.scheme, tensors = layer.read()
                    packed.set_tensors({leaf: tensor.to(device) for leaf, tensor in tensors.items()})
                self._filled[is_block] = members
            return forward(*args, **kwargs)

        return fill_and_call
