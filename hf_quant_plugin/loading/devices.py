"""Where a `device_map` puts the tensors of packed layers.

Offloaded layers keep theirs mapped from the checkpoint, which the system pages in and out, so `"disk"` needs no copy.
"""

from collections.abc import Mapping
from typing import Any

import torch

from hf_quant_plugin.nn.packed import PackedModule

_OFFLOADED = ("cpu", "disk")


def _entry(name: str, device_map: Mapping[str, Any] | None) -> Any:
    if not device_map:
        return "cpu"
    path = name
    while path not in device_map and path:
        path = path.rpartition(".")[0]
    if path in device_map:
        return device_map[path]
    # A map may name the layer's tensors, or the fused experts that it was split from.
    while not (inside := [key for key in device_map if key.startswith(f"{name}." if name else "")]):
        name = name.rpartition(".")[0]
    return device_map[inside[0]]


def home_of(name: str, device_map: Mapping[str, Any] | None, running: bool = False) -> torch.device:
    """The device that holds a module's tensors, or with `running`, the one that it computes on."""
    entry = _entry(name, device_map)
    if str(entry) not in _OFFLOADED:
        return torch.device(entry)
    accelerators = (device for device in (device_map or {}).values() if str(device) not in _OFFLOADED)
    return torch.device(next(accelerators, "cpu") if running else "cpu")


def keep_from_offloading(layer: PackedModule, name: str, device_map: Mapping[str, Any] | None) -> None:
    """accelerate has not seen the layer's tensors, so the layer itself takes them to the device that computes."""
    if device_map and len(device_map) > 1:
        layer.offloaded = home_of(name, device_map) != home_of(name, device_map, running=True)
        if (hook := layer.__dict__.get("_hf_hook")) is not None:
            hook.offload_buffers = False
