"""The pytest plugin that runs tests on the simulated backend, posing as one kind of accelerator or another.

    python -m pytest -p support.simulated tests/simulated tests/gpu

It poses as an NVIDIA GPU with Triton, unless a test has the mark `kind`. Each kind is the package's own `Device` class,
less what asks a driver. Triton's programs are replaced by their exact results, since tests/kernels runs them. torch's
int4 products are its CPU versions, behind each kind's layout as torch's source has it.
"""

from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support import simulated_backend as backend

from hf_quant_plugin.kernels import dispatch, first_use, reference
from hf_quant_plugin.kernels.devices import Device, choice, device_for, table
from hf_quant_plugin.kernels.devices.cuda import Nvidia
from hf_quant_plugin.kernels.devices.mps import Mps
from hf_quant_plugin.kernels.devices.xpu import Xpu
from hf_quant_plugin.make.algorithms import column_loop
from hf_quant_plugin.make.oneshot import duration

aten = torch.ops.aten
_accelerators = choice.accelerators


class _Simulated:
    model_name = "Simulated"

    def free_memory(self):
        return backend.free_memory(self.place.index or 0)


class _Nvidia(_Simulated, Nvidia):
    fast_precision = "bfloat16"
    column_loop = "c"
    is_capturing = staticmethod(backend.is_recording)
    record = staticmethod(backend.record)


class _NvidiaWithoutTriton(_Nvidia):
    has_triton = False


class _Mps(_Simulated, Mps):
    pass


class _Xpu(_Simulated, Xpu):
    missing_dtypes = frozenset({torch.float64})
    fast_precision = "bfloat16"


class _Unknown(_Simulated, Device):
    pass


KINDS = {"cuda": _Nvidia, "cuda without triton": _NvidiaWithoutTriton, "mps": _Mps, "xpu": _Xpu, "unknown": _Unknown}


def _fields(stored, rows, low_first):
    """The int32 `[rows, K]` fields of 4 bits in a tensor's bytes."""
    pairs = stored.view(torch.uint8).view(rows, -1)
    halves = [pairs & 15, pairs >> 4]
    return torch.stack(halves if low_first else halves[::-1], 2).flatten(1).int()


def _convert(pairs, inner_tiles):
    assert pairs.dtype == torch.uint8
    packed = aten._convert_weight_to_int4pack_for_cpu(_fields(pairs, len(pairs), low_first=False), inner_tiles)
    return packed.view(torch.int32).view(len(pairs) // 8, pairs.shape[1] // (8 * inner_tiles), 32, inner_tiles // 2)


def _int4_product(x, weight, group_size, grids):
    kind, rows = table.KINDS[backend.NAME], grids.shape[1]
    assert all(tensor.is_contiguous() for tensor in (x, weight, grids))
    assert (weight.dtype, weight.dim(), grids.dtype) == (torch.int32, 2 if kind is _Xpu else 4, x.dtype)
    assert len(weight) == (rows if kind is _Xpu else rows // 8)
    if issubclass(kind, Nvidia):
        assert x.dtype == torch.bfloat16
        packed = weight.view(torch.uint8).view(rows, -1)
    else:
        packed = aten._convert_weight_to_int4pack_for_cpu(_fields(weight, rows, low_first=True), 2)
    return aten._weight_int4pack_mm_for_cpu(x, packed, group_size, grids)


def _int4_product_with_zero_points(x, weight, group_size, scales, zero_points):
    assert zero_points.dtype == torch.int8
    grids = torch.stack([scales.float(), (8 - zero_points) * scales.float()], 2)
    return _int4_product(x.float(), weight, group_size, grids).to(x.dtype)


_library = torch.library.Library("aten", "IMPL")
for _name, _function in [
    ("_convert_weight_to_int4pack", _convert),
    ("_weight_int4pack_mm", _int4_product),
    ("_weight_int4pack_mm_with_scales_and_zeros", _int4_product_with_zero_points),
]:
    _library.impl(_name, partial(backend.run, getattr(aten, _name).default, _name, on_host=_function), "PrivateUse1")


def _launch(function, *arguments):
    """Compute `function` of the arguments' host memory as one operator of the device."""
    return backend.run(aten.mm.default, "triton", *arguments, on_host=function)


def _on_host(scheme, tensors, inputs):
    """The reference kernel for a layer of the device, on the host's view of its tensors."""
    on_host = {name: backend.lower(tensor) for name, tensor in tensors.items()}
    return reference.ReferenceKernel(scheme, on_host, inputs is not None)


def _multiply(product, method, x, bias, **_):
    return _launch(_on_host(product.scheme, product.tensors, product.inputs), x, bias)


def _expand(product, dtype):
    def expand(_):
        eye = torch.eye(product.shape[1], device="cpu")
        tensors = _on_host(product.scheme, product.tensors, None).tensors
        return reference.multiply_in_strips(eye, product.scheme, tensors).T.to(dtype).contiguous()

    return _launch(expand, product.tensors["weight_scale"])


def _multiply_experts(experts, method, x, chosen):
    def multiply(x, chosen):
        inputs = x.repeat_interleave(chosen.shape[1], 0)
        output = x.new_zeros(len(inputs), experts.product.shape[0])
        for index, (own, row) in enumerate(zip(experts._references, experts._rows, strict=True)):
            mine, bias = chosen.flatten() == index, None if row[-1] is None else backend.lower(row[-1])
            output[mine] = _on_host(own.scheme, own.tensors, own.inputs)(inputs[mine], bias)
        return output

    return _launch(multiply, x, chosen)


def pytest_configure(config):
    config.addinivalue_line("markers", "kind(name): the accelerator that the simulated backend poses as")


@pytest.fixture(autouse=True)
def simulated(request):
    """What the device has seen in this test. A broken rule fails the test, even if its error was caught."""
    mark = request.node.get_closest_marker("kind")
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    kind = KINDS[parameters.get("kind") or (mark.args[0] if mark else "cuda")]
    for cached in (device_for, reference.warn_of_reference, dispatch._warn_of_second_best, column_loop._fastest_loop):
        cached.cache_clear()
    with ExitStack() as stack:
        stack.enter_context(patch.dict(table.KINDS, {backend.NAME: kind}))
        stack.enter_context(patch.object(choice, "accelerators", _accelerators))
        stack.enter_context(patch.object(first_use, "verdicts", {}))
        # Timing an accelerator takes products that are far too large for this one.
        stack.enter_context(patch.object(duration, "_rates", lambda _: duration._Rates(*[1e9] * 5)))
        if kind is _Nvidia:
            pytest.importorskip("triton")
            product = "hf_quant_plugin.kernels.gpu.product.TritonProduct"
            stack.enter_context(patch.multiple(product, run=_multiply, expand=_expand, only_launches=lambda *_: False))
            stack.enter_context(patch(f"{product}.is_capturing", staticmethod(backend.is_recording)))
            stack.enter_context(patch("hf_quant_plugin.kernels.gpu.experts.TritonExperts.run", _multiply_experts))
        seen = stack.enter_context(backend.watching(kind.missing_dtypes))
        seen.faults.clear()
        yield seen
        assert not seen.faults
