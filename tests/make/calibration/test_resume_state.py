"""The resume state on disk gives what the one in memory gives, and survives a killed run."""

import weakref

import pytest
import torch

from hf_quant_plugin.make.calibration.engine.resume import DiskResumeState, ResumeEntry, ResumeState


def fill(resume_state, commits=3):
    shared = torch.arange(6.0).reshape(2, 3)
    for number in range(commits):
        tensors = {"t": shared.T + number, "same": shared, "again": shared, "fp8": shared.to(torch.float8_e4m3fn)}
        resume_state.put(f"a.{number}", ResumeEntry(tensors, {"span": (number, float("inf"))}))
        resume_state.put(f"empty.{number}", ResumeEntry())
        resume_state.commit()
    shared.zero_()
    return resume_state


def test_disk_gives_what_memory_gives(tmp_path):
    memory = fill(ResumeState())
    for resume_state in (fill(DiskResumeState(tmp_path, {})), DiskResumeState(tmp_path, {})):
        assert list(resume_state) == list(memory)
        for key in memory:
            torch.testing.assert_close(resume_state.get(key).tensors, memory.get(key).tensors, rtol=0, atol=0)
            assert resume_state.info(key) == memory.get(key).info
    assert memory.get("a.2").tensors["same"].sum() == 15


def test_a_commit_frees_the_tensors_that_it_wrote(tmp_path):
    resume_state = DiskResumeState(tmp_path, {})
    resume_state.put("a", ResumeEntry({"t": torch.ones(3)}))
    held = weakref.ref(resume_state.get("a").tensors["t"])
    assert held() is not None
    resume_state.commit()
    assert held() is None


def test_what_is_not_committed_is_gone(tmp_path):
    fill(DiskResumeState(tmp_path, {})).put("late", ResumeEntry())
    (tmp_path / "00003.draft").write_bytes(b"half")
    assert "late" not in DiskResumeState(tmp_path, {})
    assert not (tmp_path / "00003.draft").exists()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_commit_takes_the_later_ones_along(tmp_path, damage):
    fill(DiskResumeState(tmp_path, {}))
    damage(tmp_path / "00001.entries")
    assert list(DiskResumeState(tmp_path, {})) == ["a.0", "empty.0"]


def test_a_run_that_finished_nothing_binds_no_other(tmp_path):
    DiskResumeState(tmp_path, {"recipe": "mistyped"})
    fill(DiskResumeState(tmp_path, {"recipe": "right"}))
    assert DiskResumeState(tmp_path, {"recipe": "right"}).commits == 3
