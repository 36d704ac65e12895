"""One `Device` class for each kind of device. The rest of the package asks these, and never tests for a kind."""

from hf_quant_plugin.kernels.devices.base import Device, Precision
from hf_quant_plugin.kernels.devices.table import CPU, device_for, widen

__all__ = ["CPU", "Device", "Precision", "device_for", "widen"]
