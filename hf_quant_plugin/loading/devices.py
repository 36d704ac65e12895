"""Finding the devices that a `device_map` assigns to packed layers.

Offloaded layers keep their tensors mapped from the checkpoint, which the system pages in and out, so `"disk"` needs no
copy.
"""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from hf_quant_plugin.nn.packed import PackedModule

_OFFLOADED = ("cpu", "disk")


def storage_device(name: str, device_map: Mapping[str, Any] | None) -> torch.device:
    """The device that holds the tensors of the module `name`. That is the CPU for an offloaded module."""
    entry = _entry_for(name, device_map)
    return torch.device("cpu" if str(entry) in _OFFLOADED else entry)


def compute_device(name: str, device_map: Mapping[str, Any] | None) -> torch.device:
    """The device that the module `name` computes on. An offloaded module uses the map's first accelerator, if any."""
    entries = [_entry_for(name, device_map), *(device_map or {}).values()]
    return torch.device(next((entry for entry in entries if str(entry) not in _OFFLOADED), "cpu"))


def keep_from_offloading(layer: PackedModule, name: str, device_map: Mapping[str, Any] | None) -> None:
    """Have an offloaded packed layer move its own tensors to the device that computes, in place of accelerate's hook.

    accelerate has not seen those tensors, because the layer got them after the model was dispatched.
    """
    if device_map and len(device_map) > 1:
        layer.offloaded = storage_device(name, device_map) != compute_device(name, device_map)
        layer.visited_device = compute_device(name, device_map)
        if (hook := vars(layer).get("_hf_hook")) is not None:
            hook.offload_buffers = False


def pass_on_hook(old: nn.Module, new: nn.Module) -> None:
    """Have a module's replacement move its inputs to its device too, if accelerate had the old module do that."""
    hook = vars(old).get("_hf_hook")
    if hook is None or any(tensor.is_meta for tensor in (*new.parameters(), *new.buffers())):
        return
    for part in getattr(hook, "hooks", [hook]):
        if isinstance(part, AlignDevicesHook) and not part.offload:
            moving = AlignDevicesHook(part.execution_device, io_same_device=part.io_same_device)
            add_hook_to_module(new, moving, append=True)


def _entry_for(name: str, device_map: Mapping[str, Any] | None) -> Any:
    """The value that the map has for the module `name`, such as `0`, `"cpu"` or `"disk"`."""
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
