import sys
import weakref

import psutil
import pytest
import torch
from greenlet import getcurrent, greenlet
from support.runs import assert_same_checkpoint, run
from support.small_models import saved, token_rows

from hf_quant_plugin.calibration.engine import spill as spill_module
from hf_quant_plugin.calibration.engine.spill import Spill

SIDE = 256
SIZE = 4 * SIDE * SIDE


def pause():
    getcurrent().parent.switch()


def in_file(tensor):
    return tensor.untyped_storage().filename is not None


def with_aliases():
    """Writes through one view after the pause, and reads through the others."""
    base = torch.arange(float(SIDE * SIDE)).reshape(SIDE, SIDE)
    nested = {"views": [base.T[1:], (base.view(torch.int32), base[3].expand(2, -1))]}
    mirrored = torch.full((SIDE, SIDE), 1 + 2j).conj()
    del base
    pause()
    nested["views"][0].mul_(3)
    tensors = [nested["views"][0], *nested["views"][1], mirrored]
    return [tensor.clone() for tensor in tensors], [tensor.stride() for tensor in tensors], list(map(in_file, tensors))


def through(spill, function):
    task = greenlet(function)
    task.switch()
    spill.park(task)
    return task.switch()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_values_strides_and_aliases_survive(tmp_path, mode):
    with mode(), Spill(0, tmp_path) as spill:
        (values, strides, filed), expected = through(spill, with_aliases), through(Spill(), with_aliases)
    assert all(map(torch.equal, values, expected[0])) and strides == expected[1]
    assert all(filed) and not any(expected[2])
    assert not list(tmp_path.iterdir())


def test_device_tensors_come_back_when_their_task_resumes(tmp_path, monkeypatch):
    """The CPU plays the GPU."""
    monkeypatch.setattr(spill_module, "_needs_return", lambda storage: True)
    with Spill(0, tmp_path) as spill:
        values, _, filed = through(spill, with_aliases)
    assert spill.written_bytes == 3 * SIZE and not any(filed)
    assert all(map(torch.equal, values, through(Spill(), with_aliases)[0]))


def test_weights_and_storages_with_users_elsewhere_stay(tmp_path):
    holder = torch.nn.Linear(SIDE, SIDE).requires_grad_(False)

    def work():
        tensors = [holder.weight, holder.weight.T, holder.weight.data, torch.zeros(SIDE, SIDE)]
        holder.row = tensors[-1][0]
        pause()
        tensors[-1].add_(1)

    with Spill(0, tmp_path) as spill:
        through(spill, work)
    assert spill.written_bytes == 0 and holder.row.sum() == SIDE


def test_budget_is_kept_and_freed(tmp_path):
    def work():
        own = torch.ones(SIDE, SIDE)
        pause()
        return in_file(own)

    with Spill(2 * SIZE, tmp_path) as spill:
        for _ in range(2):
            tasks = [greenlet(work) for _ in range(5)]
            for task in tasks:
                task.switch()
                spill.park(task)
                spill.park(task)
            assert [task.switch() for task in tasks] == [False, False, True, True, True]
            for task in tasks:
                spill.release(task)


def test_parking_keeps_no_tensor_alive(tmp_path):
    def work():
        own = torch.ones(SIDE, SIDE)
        pause()
        watched, own = weakref.ref(own), None
        return watched() is None

    with Spill(0, tmp_path) as spill:
        assert through(spill, work)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident size of mappings")
def test_pages_leave_the_resident_set_again_after_a_read(tmp_path):
    def resident():
        return sum(area.rss for area in psutil.Process().memory_maps() if str(tmp_path) in area.path)

    tensor, task = torch.ones(SIDE, SIDE), greenlet(pause)
    task.switch()
    with Spill(0, tmp_path) as spill:
        spill.park(task, [tensor])
        assert (resident(), tensor.sum().item(), resident()) == (0, SIDE * SIDE, SIZE)
        spill.park(task, [tensor])
        assert resident() == 0


@pytest.mark.parametrize("kind", ["llama", "glm4_moe"])
def test_a_run_that_spills_everything_writes_the_same_tensors(tmp_path, monkeypatch, kind):
    source, moved, file = saved(tmp_path / "source", kind), [], Spill._file
    run(source, tmp_path / "kept", dataset=token_rows(3))
    monkeypatch.setattr(spill_module, "_SMALLEST", 1)
    monkeypatch.setattr(Spill, "_file", lambda self, storage: moved.append(1) or file(self, storage))
    run(source, tmp_path / "spilled", dataset=token_rows(3), memory_budget=0)
    assert len(moved) > 20
    assert_same_checkpoint(tmp_path / "spilled", tmp_path / "kept")
