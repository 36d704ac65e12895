"""The kinds of device are told apart in one place. tests/simulated runs each kind."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hf_quant_plugin
from hf_quant_plugin.kernels.devices.cuda import Nvidia, Rocm
from hf_quant_plugin.kernels.devices.mps import Mps
from hf_quant_plugin.utils.memory import is_out_of_memory

PACKAGE = Path(hf_quant_plugin.__file__).parent
KINDS = {"cuda", "hip", "mps", "xpu"}


def names_a_kind(node):
    """Whether this is `torch.cuda`, `torch.version.hip`, `x.is_cuda`, the string "cuda", or the like."""
    if isinstance(node, ast.Attribute):
        is_of_torch = ast.unparse(node.value) in ("torch", "torch.version")
        return (is_of_torch and node.attr in KINDS) or node.attr in {f"is_{kind}" for kind in KINDS}
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.partition(":")[0] in KINDS


def test_only_the_devices_and_tritons_launcher_test_for_a_kind_of_accelerator():
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(kind in (text := path.read_text(encoding="utf-8")) for kind in KINDS)
        and any(map(names_a_kind, ast.walk(ast.parse(text))))
    }
    assert {name for name in found if not name.startswith("kernels/devices/")} == {"kernels/gpu/launch.py"}


@pytest.mark.parametrize(
    ("kind", "version", "target", "precision"),
    [
        (Nvidia, (7, 5), "", "float32"),
        (Nvidia, (8, 6), "", "bfloat16"),
        (Rocm, (9, 0), "gfx906:xnack-", "float32"),
        (Rocm, (10, 3), "gfx1030", "float32"),
        (Rocm, (9, 4), "gfx942:sramecc+", "bfloat16"),
    ],
)
def test_bfloat16_is_chosen_by_each_makers_own_numbers(monkeypatch, kind, version, target, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: version)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=target))
    assert kind(torch.device("cuda")).fast_precision == precision


def test_memory_that_torch_has_cached_counts_as_free(monkeypatch):
    for name, answer in {"mem_get_info": (10, 100), "memory_reserved": 80, "memory_allocated": 30}.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    assert Nvidia(torch.device("cuda")).free_memory() == 60


def test_a_mac_stays_within_its_recommended_memory(monkeypatch):
    answers = {"recommended_max_memory": 100, "current_allocated_memory": 30, "driver_allocated_memory": 50}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.mps, name, lambda answer=answer: answer)
    assert Mps(torch.device("mps")).free_memory() == 70


def test_running_out_of_memory_is_recognised_in_its_other_forms():
    assert is_out_of_memory(RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"))
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
