"""Choosing the device on which a checkpoint is loaded whole, before any weight is read."""

import torch

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.inspection import inspect_checkpoint
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels.devices import CPU, choice
from hf_quant_plugin.loading.auto import find_adapters_base


def device_to_run(source: CheckpointSource, requested: str | torch.device | None, dtype: str) -> choice.Choice:
    """The requested device, or else the one on which the checkpoint writes text fastest."""
    if requested is not None and not choice.is_auto(requested):
        return choice.Choice(torch.device(requested))
    if not choice.accelerators():
        return choice.Choice(CPU)
    return choice.for_generation(*schemes_and_bytes(source, dtype))


def schemes_and_bytes(source: CheckpointSource, dtype: str) -> tuple[set[Scheme], int]:
    """The schemes of a checkpoint's layers, and the size of its weights once they are loaded in this dtype."""
    source = find_adapters_base(source)
    source = source.base if isinstance(source, AdapterSource) else source
    try:
        info = inspect_checkpoint(source)
    except UnsupportedError:  # Another package loads this format.
        return set(), source.weight_bytes
    dense_bytes = info.file_bytes - sum(layer.bytes for layer in info.layers if layer.scheme is not None)
    widening = dense_bytes if dtype == "float32" else 0
    return {layer.scheme for layer in info.layers if layer.scheme is not None}, info.file_bytes + widening
