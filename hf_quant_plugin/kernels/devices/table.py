"""The table of the kinds of device."""

from functools import cache

import torch
from torch import Tensor

from hf_quant_plugin.kernels.devices.base import Device
from hf_quant_plugin.kernels.devices.cpu import Cpu
from hf_quant_plugin.kernels.devices.cuda import Nvidia, Rocm
from hf_quant_plugin.kernels.devices.mps import Mps
from hf_quant_plugin.kernels.devices.xpu import Xpu

CPU = torch.device("cpu")
#: The class for each type of torch device. Any other type gets `Device` itself.
KINDS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Rocm if torch.version.hip else Nvidia, "mps": Mps, "xpu": Xpu}


@cache
def device_for(place: torch.device) -> Device:
    """The `Device` that describes a torch device."""
    return KINDS.get(place.type, Device)(place)


def widen(tensor: Tensor) -> Tensor:
    """A tensor in float64, or in float32 if its device has nothing wider."""
    return tensor.to(device_for(tensor.device).widest_float)
