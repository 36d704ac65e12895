"""Opening a checkpoint as a model whose weights are read on demand, so that only the block in use takes memory."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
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
from hf_quant_plugin.loading.meta_model import build_meta_model, connect_weights
from hf_quant_plugin.loading.placing import place
from hf_quant_plugin.loading.state import state_reader
from hf_quant_plugin.loading.weight_reader import FileWeightReader, MatchedTensors, match_tensors
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.nn.embedding import PackedEmbedding, packed_like
from hf_quant_plugin.nn.experts import split_experts
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache
from hf_quant_plugin.utils.modules import override_forward
from hf_quant_plugin.utils.process import require_supported_transformers


@dataclass
class StreamedModel:
    """A model whose weights are read on demand: a meta model, and the readers of its tensors.

    The meta model is in eval mode, and its experts are split. A model that is wholly in memory can be passed in the
    same form, without readers.
    """

    model: PreTrainedModel
    #: The reader of the Parameters. It is None if the model holds its own weights, or none were to be read.
    weights: FileWeightReader | None = None
    #: The stored tensors that the model has no place for, and that servers may use.
    unused: dict[str, Stored] = field(default_factory=dict)
    #: The packed layers of a quantized checkpoint. They hold tensors only while their block runs.
    layers: dict[str, StoredLayer] = field(default_factory=dict)
    #: The quantized modules that are read as floats.
    expanded: list[str] = field(default_factory=list)

    def stored_state(self) -> Callable[[str], Tensor]:
        """A function that returns the checkpoint's values for a key of the loaded model's `state_dict()`."""
        assert self.weights is not None
        return state_reader(self.model, self.weights.stored, self.layers, lambda name: self.layers[name].read()[1])


def open_dense(
    source: CheckpointSource, values: bool = True, like: PreTrainedModel | None = None, dtype: torch.dtype | None = None
) -> StreamedModel:
    """Open a checkpoint as a dense model whose weights are read on demand.

    Another maker's quantized layers are expanded as they are read. An adapter is merged into its base, which may be
    quantized in any format.

    If `values` is false, no weight is downloaded or read, and buffers stay on the meta device. `build_meta_model`
    explains `like`.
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
    elif values or source.is_downloaded:
        matched = _match_expanded(model, settings, tensors)
    else:
        matched = _match_expanded(model, settings, _placeholder_values(tensors))
    weights = connect_weights(model, matched, source, values)
    if isinstance(source, AdapterSource):
        merge_adapter(model, weights.tensors, source, values)
    return StreamedModel(model, weights, worth_keeping(matched.unused))


def _settings_to_expand(source: CheckpointSource) -> Settings | None:
    """The parsed config of a quantized checkpoint that is to be read as dense, or None for a dense checkpoint.

    This raises for a format that cannot be expanded, and for one of our own unless it is the base of an adapter.
    """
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


def _match_expanded(model: PreTrainedModel, settings: Settings, tensors: Mapping[str, Stored]) -> MatchedTensors:
    """Match a quantized checkpoint with a dense meta model, whose weights are then expanded as they are read."""
    conversions = get_model_conversion_mapping(model)
    placement = place(model, settings, (), tensors, conversions)
    matched = match_tensors(model, placement.dense, conversions)
    matched.held |= expanded_weights(model, placement.layers)
    matched.unused = expanded_unused(placement.reader, matched.unused, model.dtype)
    return matched


def _placeholder_values(headers: Mapping[str, Stored]) -> dict[str, Stored]:
    """Tensors of the given shapes and dtypes that hold constants, for a checkpoint that has not been downloaded.

    The constants pass the checks of the few tensors that `place` reads: biases that the model lacks, and the cache's
    scales.
    """
    fill = {name: torch.zeros if name.endswith("bias") else torch.ones for name in headers}
    return {name: Stored.computed(t.shape, t.dtype, partial(fill[name], t.shape)) for name, t in headers.items()}


def open_checkpoint(source: CheckpointSource, like: PreTrainedModel | None = None) -> StreamedModel | None:
    """Open a checkpoint as it is stored, dense or packed, or return None if only the stock loader can read it.

    `like` is a model that was loaded from the checkpoint; see `build_meta_model`.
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


def _open_packed(source: CheckpointSource, settings: Settings | None, like: PreTrainedModel | None) -> StreamedModel:
    """Open a quantized checkpoint as a meta model whose packed layers are filled when their block is called."""
    require_supported_transformers()
    tensors = source.tensors()
    model = build_meta_model(source, tensors, like)
    placement = place(model, settings, source.weight_files, tensors)
    for name, layer in placement.layers.items():
        packed = packed_like(model.get_submodule(name), layer.scheme, layer.placeholders)
        packed.set_tensors({})
        model.set_submodule(name, packed)
    matched = match_tensors(model, placement.dense)
    weights = connect_weights(model, matched, source)
    for name, scales in placement.kv_scales.items():
        assert placement.reader.config.kv_cache_scheme is not None
        quantize_kv_cache(model.get_submodule(name), placement.reader.config.kv_cache_scheme, scales)
    _LayerLoader().install(model, placement.layers)
    if source.declared and source.declared.is_foreign:
        matched.unused = expanded_unused(placement.reader, matched.unused, model.dtype)
    return StreamedModel(model, weights, worth_keeping(matched.unused), placement.layers, placement.expanded)


def open_streamed(source: CheckpointSource) -> StreamedModel:
    """Open any checkpoint so that it can be run. One that cannot be read block by block is loaded whole."""
    opened = open_checkpoint(source)
    if opened is None or source.is_pickled:
        message = f"The format of {source.name} cannot be read block by block, so it is loaded whole."
        warnings.warn(message, FallbackWarning, stacklevel=2)
    return opened or StreamedModel(load_source(source))


class _LayerLoader:
    """The loader that fills the packed layers of a block when it is called, and empties those of the block before."""

    def __init__(self) -> None:
        #: The layers that hold tensors now: under True those of the last block, under False the last other layer.
        self._filled: dict[bool, dict[PackedModule, StoredLayer]] = {True: {}, False: {}}

    def install(self, model: nn.Module, layers: dict[str, StoredLayer]) -> None:
        """Wrap the `forward` of each block that has packed layers, and of each packed Linear outside the blocks."""
        blocks = find_blocks(model)
        units: dict[str, dict[PackedModule, StoredLayer]] = {}
        for name, layer in layers.items():
            packed = model.get_submodule(name)
            assert isinstance(packed, PackedModule)
            if isinstance(packed, PackedEmbedding):
                # Models read tables from anywhere. They stay mapped, so only the rows in use take memory.
                packed.scheme, tensors = layer.read()
                packed.set_tensors(tensors)
                continue
            unit = next((outer for outer in ancestors(name) if outer in blocks), name)
            units.setdefault(unit, {})[packed] = layer
        for unit, members in units.items():
            module = model.get_submodule(unit)
            # A hook would run before the sequential pass has paused the batch at this block.
            override_forward(module, self._forward_that_fills(module.forward, members, unit in blocks), ExitStack())

    def _forward_that_fills(
        self, forward: Callable[..., Any], members: dict[PackedModule, StoredLayer], is_block: bool
    ) -> Callable[..., Any]:
        """A `forward` that first reads the tensors of the packed layers `members`, unless they hold them already."""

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
