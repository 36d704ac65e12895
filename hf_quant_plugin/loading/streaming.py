"""Opens a checkpoint so that only the block in use takes memory."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from os import PathLike
from typing import Any

import torch
from torch import nn

from hf_quant_plugin.checkpoint.readers import neural_compressor
from hf_quant_plugin.checkpoint.readers.base import Layer
from hf_quant_plugin.checkpoint.readers.table import Settings, find_settings, read_settings
from hf_quant_plugin.checkpoint.source import Origin
from hf_quant_plugin.errors import FallbackWarning, UnsupportedError
from hf_quant_plugin.evaluation.scores import Streamed
from hf_quant_plugin.formats.compressed_tensors import StockFeatureError
from hf_quant_plugin.loading.auto import fetch, load
from hf_quant_plugin.loading.meta_model import Opened, attach, build_meta_model
from hf_quant_plugin.loading.placing import place
from hf_quant_plugin.loading.weight_reader import FileWeightReader, match_tensors
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.nn.experts import split_experts
from hf_quant_plugin.nn.kv_cache import quantize_kv_cache
from hf_quant_plugin.nn.linear import PackedLinear

_QUANTIZED = re.compile(r"\.(qweight|qzeros|weight_packed|weight_scale|weight_scale_inv|SCB|weight\.absmax)$")


def open_dense(origin: Origin, values: bool = True) -> Opened:
    """Without `values`, no weight is downloaded or read: buffers stay on the meta device, and there is no source."""
    remedy = "Start from the dense model that it was made from."
    if settings_of(origin)[0] is not None or (origin.folder / neural_compressor.WEIGHTS_FILE).is_file():
        raise UnsupportedError(f"{origin.name} is already quantized. {remedy}")
    tensors = origin.tensors() if values else origin.headers()
    if marked := next(filter(_QUANTIZED.search, tensors or ()), None):
        raise UnsupportedError(f"{origin.name} is already quantized, as its tensor {marked} shows. {remedy}")
    model = build_meta_model(origin, tensors)
    if tensors is None:
        split_experts(model)
        return Opened(model, FileWeightReader({}, {}), {})
    return attach(model, match_tensors(model, tensors), origin, values)


def open_checkpoint(origin: Origin) -> Opened | None:
    """A dense checkpoint, or one that stays packed. None for one that is the stock loader's."""
    if settings_of(origin)[0] is None:
        return open_dense(origin)
    try:
        settings = read_settings(*settings_of(origin))
    except StockFeatureError:
        return None
    return None if settings is None else _open_packed(origin, settings)


def _open_packed(origin: Origin, settings: Settings) -> Opened:
    tensors = origin.tensors()
    model = build_meta_model(origin, {name: stored for name, stored in tensors.items() if name.endswith("weight")})
    placement = place(model, settings, origin.files, tensors)
    for name, layer in placement.layers.items():
        packed = PackedLinear.replacing(model.get_submodule(name), layer.scheme, layer.placeholders)
        packed.set_tensors({})
        model.set_submodule(name, packed)
    opened = attach(model, match_tensors(model, placement.dense), origin)
    for name, scales in placement.kv.items():
        assert placement.dialect.config.kv_cache_scheme is not None
        quantize_kv_cache(model.get_submodule(name), placement.dialect.config.kv_cache_scheme, scales)
    _Shelf(model, placement.layers)
    return replace(opened, layers=placement.layers)


def open_streamed(
    source: str | PathLike[str],
    *,
    base_model: str | PathLike[str] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    trust_remote_code: bool = False,
) -> Streamed:
    """Any checkpoint, for `calibration.evaluation.compare`. What cannot be read block by block is loaded whole."""
    hub: dict[str, Any] = {"revision": revision, "token": token}
    if fetch(source, neural_compressor.CONFIG_FILE, **hub) is None:
        origin = Origin(source, revision, token, trust_remote_code)
        if (opened := open_checkpoint(origin)) is not None:
            if origin.is_pickled:
                _report_whole(source)
            return Streamed(opened.model, opened.source)
    _report_whole(source)
    return Streamed(load(source, base_model, trust_remote_code=trust_remote_code, **hub), None)


def _report_whole(source: object) -> None:
    warnings.warn(f"The format of {source} cannot be read block by block, so it is loaded whole.", FallbackWarning, 3)


def settings_of(origin: Origin) -> tuple[Any, bool, bool]:
    return find_settings([vars(origin.config), vars(origin.config.get_text_config(decoder=True))])


class _Shelf:
    """Fills the packed layers of a block when it is called, and empties those of the block before."""

    def __init__(self, model: nn.Module, layers: dict[str, Layer]) -> None:
        blocks = find_blocks(model)
        units: dict[str, dict[Any, Layer]] = {}
        for name, layer in layers.items():
            unit = next((outer for outer in ancestors(name) if outer in blocks), name)
            units.setdefault(unit, {})[model.get_submodule(name)] = layer
        #: The last block, and the last layer outside the blocks.
        self._filled: dict[bool, dict[Any, Layer]] = {True: {}, False: {}}
        for unit, members in units.items():
            module: Any = model.get_submodule(unit)
            # A hook would run before the sweep has paused the batch at this block.
            module.forward = self._filling(module.forward, members, unit in blocks)

    def _filling(self, forward: Callable[..., Any], members: dict[Any, Layer], is_block: bool) -> Callable[..., Any]:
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
