"""torch's own int4 and int8 products as kernels, on any accelerator, against the reference on the CPU."""

import pytest
import torch
from support.accelerator import DEVICE, IS_SIMULATED
from support.kernel_cases import GGML_SCHEMES, SCHEMES, error, random_input, random_layer

from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.kernels.devices import device_for
from hf_quant_plugin.kernels.reference import ReferenceKernel
from hf_quant_plugin.kernels.torch_products import TorchKernel, readable_as

pytestmark = [
    pytest.mark.skipif(DEVICE is None, reason="needs an accelerator"),
    pytest.mark.filterwarnings("error::hf_quant_plugin.FallbackWarning"),
    pytest.mark.parametrize("kind", ["cuda without triton", "mps", "xpu"] if IS_SIMULATED else [DEVICE]),
]

ALL = SCHEMES | GGML_SCHEMES | {"W4A16": PRESETS["W4A16"]}
INT4 = ["W4A16", "int4-g32-zeros", "int4-channel", "int4-tensor-zeros", "int4-teq", "W4A8", "Q4_K", "Q4_1"]
INT8 = ["W8A16", "int8-zeros", "int8-channel", "int8-bytes", "W8A8", "w8a8-static"]


def kernels(name, rows, columns, dtype):
    """The layer's kernel on the device, and the reference on the CPU."""
    device, tensors = device_for(torch.device(DEVICE)), random_layer(ALL[name], rows, columns, dtype)
    if not any(method.reads in readable_as(ALL[name]) and dtype in method.dtypes for method in device.torch_methods):
        pytest.skip("torch has no such product for this device")
    moved = {key: tensor.to(DEVICE) for key, tensor in tensors.items()}
    kernel = TorchKernel(ALL[name], moved, columns, True, device.torch_methods, device.is_capturing)
    return kernel, ReferenceKernel(ALL[name], tensors)


@pytest.mark.parametrize("name", INT4 + INT8)
@pytest.mark.parametrize(("dtype", "columns"), [(torch.bfloat16, 256), (torch.float16, 352)], ids=str)
def test_every_scheme_that_they_read(kind, name, dtype, columns):
    kernel, reference = kernels(name, 64, columns, dtype)
    bias = torch.linspace(-1, 1, 64).to(dtype)
    for tokens in (1, 20) if name in INT8 else (1, 300):
        x = random_input(tokens, columns, dtype)
        actual = kernel(x.to(DEVICE), bias.to(DEVICE)).cpu()
        assert actual.dtype == dtype
        assert error(actual, reference(x.float(), bias)) < 4 * torch.finfo(dtype).eps
        assert kernel.name == "torch"


def test_a_scale_that_changes_in_place_is_seen(kind):
    kernel, reference = kernels("W4A16", 16, 128, torch.bfloat16)
    x = random_input(1, 128, torch.bfloat16)
    kernel(x.to(DEVICE), None)
    kernel.reference.tensors["weight_scale"].mul_(2)
    assert error(kernel(x.to(DEVICE), None).cpu(), 2 * reference(x.float(), None)) < 0.03


@pytest.mark.parametrize(
    ("name", "rows"), [("int4-g16", 32), ("int4-g_idx", 32), ("int3-zeros", 32), ("w8a8-groups", 32), ("W4A16", 24)]
)
def test_other_layers_are_refused(kind, name, rows):
    device = device_for(torch.device(DEVICE))
    with pytest.raises(ValueError, match="torch"):
        TorchKernel(ALL[name], random_layer(ALL[name], rows, 128), 128, True, device.torch_methods, device.is_capturing)
