"""The accelerator that tests/gpu runs on, which may be the simulated one."""

import pytest
import torch
from transformers import AutoModelForCausalLM

_found = torch.accelerator.current_accelerator(check_available=True)
#: The type of the accelerator, or None.
DEVICE = None if _found is None else _found.type
IS_SIMULATED = DEVICE == "sim"

needs_cuda = pytest.mark.skipif(DEVICE not in ("cuda", "sim"), reason="needs a CUDA device")
#: For what the simulated device cannot do, or would take too long over.
on_hardware = pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")


def sampled(values, *simulated):
    """Parameters for a test, of which the simulated device takes only those in `simulated`."""
    return [value if value in simulated else pytest.param(value, marks=on_hardware) for value in values]


def load(folder, **options):
    """Newer versions of transformers would download kernels for a model that is loaded onto a GPU."""
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)


def kernels(model):
    return {module.kernel_name for module in model.modules() if hasattr(module, "kernel_name")}
