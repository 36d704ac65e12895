"""What the device "auto" stands for: the fastest device that can do a job and hold it."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch

from hf_quant_plugin.formats.scheme import QuantArgs, Scheme
from hf_quant_plugin.kernels.devices.base import Device, grids_of
from hf_quant_plugin.kernels.devices.table import CPU, device_for
from hf_quant_plugin.utils.ranks import own_device, ranks_on_this_machine, world_size
from hf_quant_plugin.utils.wording import size_text

AUTO = "auto"
#: What a model needs on a device beside its weights, for its cache and its activations: a share, and a number of bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.1, 512 << 20


class Choice(NamedTuple):
    """The device for a job, and what to tell the user about it."""

    device: torch.device
    #: Why an accelerator was passed over, if one was.
    reason: str | None = None
    #: Whether the model has to be split over all accelerators, of which `device` is the first.
    is_split: bool = False

    def __str__(self) -> str:
        if self.is_split:
            return f"all {self.device.type} devices, since {self.reason}"
        return str(device_for(self.device)) + (f", since {self.reason} (--device overrides)" if self.reason else "")

    @property
    def device_map(self) -> str:
        """The choice as `from_pretrained` takes it."""
        return "auto" if self.is_split else str(self.device)


def accelerators() -> list[Device]:
    """The machine's accelerators, in torch's order."""
    if (kind := torch.accelerator.current_accelerator(check_available=True)) is None:
        return []
    return [device_for(torch.device(kind.type, index)) for index in range(torch.accelerator.device_count())]


def held_device(model: torch.nn.Module) -> torch.device:
    """The first accelerator that holds some of a model's Parameters, or else the CPU."""
    places = (parameter.device for parameter in model.parameters() if not parameter.is_meta)
    return next((place for place in places if not device_for(place).is_host), CPU)


def is_auto(requested: str | torch.device | None) -> bool:
    """Whether the value of a `device` option leaves the choice to this package."""
    return requested is None or requested == AUTO


def for_calibration(
    requested: str | torch.device | None,
    grids: Collection[QuantArgs | None],
    needed_bytes: int = 0,
    in_memory: torch.nn.Module | None = None,
) -> Choice:
    """The device on which to quantize or to evaluate with these grids. A requested one that lacks a dtype raises.

    If nothing is requested, a model that is `in_memory` computes where it is. So does one on an accelerator for "auto".
    """
    if in_memory is not None and is_auto(requested):
        held = held_device(in_memory)
        requested = held if requested is None or held != CPU else requested
    if not is_auto(requested):
        device_for(device := own_device(requested)).require(grids)
        return Choice(device)
    if not (found := accelerators()):
        return Choice(CPU)
    if reason := found[0].refusal(grids):
        return Choice(CPU, reason)
    if world_size() > 1:
        # All ranks must come to the same choice, so none looks at its free memory.
        if found[0].collective_backend is None or len(found) < ranks_on_this_machine():
            return Choice(CPU, "each rank would need a GPU of its own that can reach the others")
        return Choice(own_device(found[0].place.type))
    roomy = next(_with_room(found, needed_bytes), None)
    return Choice(CPU, _lack_of_room(found, needed_bytes)) if roomy is None else Choice(roomy.place)


def for_generation(schemes: Collection[Scheme], weight_bytes: int) -> Choice:
    """The device on which a model with layers of these schemes, and with weights of this size, writes text fastest."""
    if not (found := accelerators()):
        return Choice(CPU)
    first = found[0]
    if reason := first.refusal(grids_of(schemes)):
        return Choice(CPU, reason)
    if schemes and device_for(CPU).missing_kernels is None:
        if not first.outruns_cpu:
            return Choice(CPU, f"its kernels decode a token in one call, and those for {first.place.type} do not")
        if slow := next((scheme for scheme in schemes if not first.decodes_fast(scheme)), None):
            return Choice(CPU, f"{first} has no fast kernel for {slow}")
    needed = round(weight_bytes * (1 + _SPARE_SHARE)) + _SPARE_BYTES
    if (roomy := next(_with_room(found, needed), None)) is not None:
        return Choice(roomy.place)
    if sum(device.free_memory() for device in found) >= needed + _SPARE_BYTES * (len(found) - 1):
        return Choice(first.place, _lack_of_room(found, needed), is_split=True)
    # Offloaded weights would cross the bus for every token, which takes longer than the CPU takes to read them.
    return Choice(CPU, _lack_of_room(found, needed))


def _with_room(devices: list[Device], needed_bytes: int) -> Iterator[Device]:
    """The devices that have this much memory free. Asking one takes some of it, so they are asked one by one."""
    return (device for device in devices if device.free_memory() >= needed_bytes)


def _lack_of_room(devices: list[Device], needed_bytes: int) -> str:
    best = max(devices, key=lambda device: device.free_memory())
    return f"this needs about {size_text(needed_bytes)}, and {best} has {size_text(best.free_memory())} free"
