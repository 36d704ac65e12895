"""What torch runs for a packed layer must fit in a CUDA graph. The CPU dispatches the same operators as a GPU."""

import pytest
import torch
from support.kernel_cases import SCHEMES, random_input, random_layer
from torch.utils._python_dispatch import TorchDispatchMode

from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.storage import decode_rows
from hf_quant_plugin.kernels.reference import ReferenceKernel

ALL_SCHEMES = SCHEMES | {name: scheme for name, scheme in PRESETS.items() if "FP6" in name}


class HostTraffic(TorchDispatchMode):
    """Lists the operators that read a value back, or make a tensor of Python's numbers."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if operator.overloadpacket is aten.index:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if waits or operator.overloadpacket is aten.lift_fresh:
            self.found.append(operator)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("act", [lambda x: x.new_tensor([1.0]), lambda x: x[0].item(), lambda x: x[x > 0]])
def test_traffic_is_seen(act):
    x = torch.ones(2)
    with HostTraffic() as traffic:
        act(x)
    assert traffic.found


@pytest.mark.parametrize("name", ALL_SCHEMES)
def test_the_reference_and_a_tables_rows_stay_on_the_device(name):
    scheme, x, ids = ALL_SCHEMES[name], random_input(2, 96), torch.tensor([3, 0])
    tensors = random_layer(scheme, 12, 96)
    with HostTraffic() as traffic:
        ReferenceKernel(scheme, tensors)(x, None)
        decode_rows(scheme, tensors, 96, ids)
    assert not traffic.found
