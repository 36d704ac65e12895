"""The CPU, whose kernels are the C extension's."""

import sys
from functools import partial

import torch

from hf_quant_plugin.formats.scheme import Scheme
from hf_quant_plugin.kernels import native
from hf_quant_plugin.kernels.c_dense import is_slow_in_torch
from hf_quant_plugin.kernels.devices.base import Device, KernelMaker, Precision

#: The instruction sets on which the C kernels' integer products beat torch's float32 ones.
_FAST_INTEGER_SETS = ("avx2", "avx512_vnni")


class Cpu(Device):
    """The host's processor."""

    is_host = True
    collective_backend = "gloo"
    # Small batches stay in the caches.
    batch_tokens = 1024
    sensitivity_tokens = 512

    def kernels(self, int8: bool = False) -> list[KernelMaker]:
        return [] if native.MISSING else [partial(native.native_kernel, isa=native.choose_isa(), int8=int8)]

    @property
    def missing_kernels(self) -> str | None:
        if native.MISSING:
            remedy = "Reinstall" if sys.platform == "win32" else "Install GCC or Clang as a C compiler, then reinstall"
            return f"the C extension is not built ({native.MISSING}). {remedy}"
        return None

    def decodes_fast(self, scheme: Scheme) -> bool:
        return not native.MISSING

    @property
    def fast_precision(self) -> Precision:
        if native.MISSING:
            return "float32"
        if not is_slow_in_torch(torch.bfloat16):
            return "bfloat16"
        return "int8" if native.choose_isa() in _FAST_INTEGER_SETS else "float32"

    def activation_budget(self) -> int:
        # Spilled pages stay in the page cache while there is room, so a small budget costs little.
        return 128 << 20
