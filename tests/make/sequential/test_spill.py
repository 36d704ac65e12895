"""Offloading changes where activations lie, and nothing else."""

import os
import sys
import weakref

import psutil
import pytest
import torch
from support import models
from support.models import saved, token_rows
from support.runs import assert_same_checkpoint, run
from support.scores import compare

from hf_quant_plugin import quantize
from hf_quant_plugin.make.sequential import spill as spill_module
from hf_quant_plugin.make.sequential.spill import Activations, Spill

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
SIDE = 256
SIZE = 4 * SIDE * SIDE


def in_file(tensor):
    return tensor.untyped_storage().filename is not None


def computed(spill, function=lambda: torch.ones(SIDE, SIDE)):
    """What a batch has computed, and its activations, after it has paused."""
    with Activations(spill) as activations:
        result = function()
    spill.offload(activations)
    return result, activations


def aliases():
    base = torch.arange(float(SIDE * SIDE)).reshape(SIDE, SIDE)
    return [base.T[1:], base.view(torch.int32), base[3].expand(2, -1), torch.full((SIDE, SIDE), 1 + 2j).conj()]


@pytest.fixture(params=[False, True], ids=["cpu", "as a gpu"])
def as_gpu(request, monkeypatch):
    """The CPU plays a GPU, whose tensors cannot be used while they are in files."""
    monkeypatch.setattr(spill_module, "_must_return", lambda device: request.param)
    return request.param


@pytest.fixture
def writes(monkeypatch):
    """The bytes written by each `Spill` that wrote any. Tiny tensors are offloaded too."""
    sizes, close = [], Spill.__exit__

    def recording(spill, *details):
        if spill.written_bytes:
            sizes.append(spill.written_bytes)
        close(spill, *details)

    monkeypatch.setattr(spill_module, "_SMALLEST", 1)
    monkeypatch.setattr(Spill, "__exit__", recording)
    return sizes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_values_strides_and_aliases_survive(tmp_path, mode, as_gpu):
    with mode(), Spill(0, tmp_path) as spill:
        (tensors, activations), expected = computed(spill, aliases), aliases()
        assert all(map(in_file, tensors))
        assert spill.written_bytes == 3 * SIZE
        spill.reload(activations)
        assert all(in_file(tensor) != as_gpu for tensor in tensors)
        tensors[0].mul_(3), expected[0].mul_(3)
    assert all(torch.equal(a, b) and a.stride() == b.stride() for a, b in zip(tensors, expected, strict=True))
    assert not list(tmp_path.iterdir())


def test_a_file_that_cannot_be_deleted_while_mapped_goes_after_its_tensor(tmp_path, monkeypatch):
    def unlink_as_on_windows(path):
        if any(mapping.path == str(path) for mapping in psutil.Process().memory_maps()):
            raise PermissionError(path)
        os.unlink(path)  # noqa: PTH108

    monkeypatch.setattr(type(tmp_path), "unlink", unlink_as_on_windows)
    with Spill(0, tmp_path) as spill:
        kept, _ = computed(spill)
        for _ in range(3):
            computed(spill)
        assert spill.written_bytes == 4 * SIZE
        assert sorted(int(path.name) for path in tmp_path.glob("*/*")) == [0, 3 * SIZE]
        assert in_file(kept)


def test_weights_and_buffers_stay(tmp_path):
    weight, buffer = torch.nn.Parameter(torch.ones(SIDE, SIDE)), torch.ones(SIDE, SIDE)
    with Spill(0, tmp_path) as spill:
        views, _ = computed(spill, lambda: [weight.T, weight.data, buffer[1:], buffer.float()])
    assert spill.written_bytes == 0
    assert not any(map(in_file, views))


def test_a_storage_with_an_unknown_alias_stays(tmp_path):
    with Spill(0, tmp_path) as spill:
        with Activations(spill) as activations:
            own = torch.zeros(SIDE, SIDE)
        unknown = own[0]
        for _ in range(2):
            spill.offload(activations)
    own.add_(1)
    assert unknown.sum() == SIDE
    assert not in_file(own)
    assert spill.written_bytes == SIZE


def test_another_batch_can_use_a_tensor_that_the_model_has_cached(tmp_path, as_gpu):
    with Spill(0, tmp_path) as spill:
        cached, first = computed(spill)
        was_in_file, _ = computed(spill, lambda: in_file(cached.add_(1)))
        spill.offload(first)
    assert was_in_file == in_file(cached) != as_gpu
    assert cached.sum() == 2 * SIDE * SIDE


def test_budget_is_kept_and_freed(tmp_path):
    with Spill(2 * SIZE, tmp_path) as spill:
        for _ in range(2):
            tensors, batches = zip(*(computed(spill) for _ in range(5)), strict=True)
            for activations in batches:
                spill.offload(activations)
            assert list(map(in_file, tensors)) == [False, False, True, True, True]
            for activations in batches:
                spill.reload(activations)


@pytest.mark.parametrize("budget", [0, None])
def test_no_tensor_is_kept_alive(tmp_path, budget):
    with Spill(budget, tmp_path) as spill:
        tensor, activations = computed(spill)
        storage, tensor = weakref.ref(tensor.untyped_storage()), None
        assert storage() is None
        assert not activations.storages


def test_tensors_without_a_plain_storage_are_left_alone(tmp_path):
    def unusual():
        return torch.eye(SIDE).to_sparse(), torch.vmap(lambda row: row + 1)(torch.zeros(SIDE, SIDE)).sum()

    with Spill(0, tmp_path) as spill:
        (sparse, total), _ = computed(spill, unusual)
    assert sparse.sum() == SIDE
    assert total == SIDE * SIDE


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size of mappings")
def test_pages_leave_the_resident_set_again_after_a_read(tmp_path):
    def resident():
        return sum(area.rss for area in psutil.Process().memory_maps() if str(tmp_path) in area.path)

    with Spill(0, tmp_path) as spill:
        tensor, activations = computed(spill)
        assert (resident(), tensor.sum().item(), resident()) == (0, SIDE * SIDE, SIZE)
        spill.offload(activations)
        assert resident() == 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "as_gpu"), [("llama", False), ("glm4_moe", True)], indirect=["as_gpu"])
def test_a_run_that_offloads_everything_writes_the_same_tensors(tmp_path, writes, kind, as_gpu):
    source = saved(tmp_path / "source", kind)
    run(source, tmp_path / "kept", dataset=token_rows(3))
    assert not writes
    run(source, tmp_path / "spilled", dataset=token_rows(3), memory_budget=0)
    assert sum(writes) > 20 * 3 * 24 * 32 * 4  # the hidden states of all three rows, twenty times over
    assert_same_checkpoint(tmp_path / "spilled", tmp_path / "kept")


@pytest.mark.slow
@pytest.mark.parametrize("as_gpu", [True], indirect=True)
def test_quantize_and_compare_keep_to_the_budget_with_the_same_results(writes, as_gpu):
    batches, scores = [{"input_ids": row[None]} for row in token_rows(3, seed=1)], []
    for budget in (None, 0):
        quantize(
            model := models.tiny("llama", models.NARROW, dtype=torch.bfloat16),
            dataset=token_rows(3),
            progress=False,
            memory_budget=budget,
        )
        calibration_writes = len(writes)
        scores.append(
            compare(model, models.tiny("llama", models.NARROW, dtype=torch.bfloat16), batches, memory_budget=budget)
        )
        assert (0 < calibration_writes < len(writes)) == (budget == 0)
        assert not any(map(in_file, [*model.parameters(), *model.buffers()]))
    assert scores[0] == scores[1]
