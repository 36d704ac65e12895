import pytest
import torch

from hf_quant_plugin.calibration.journal import DiskJournal, Entry, Journal


def fill(journal, commits=3):
    shared = torch.arange(6.0).reshape(2, 3)
    for number in range(commits):
        tensors = {"t": shared.T + number, "same": shared, "again": shared, "fp8": shared.to(torch.float8_e4m3fn)}
        journal.put(f"a.{number}", Entry(tensors, {"span": (number, float("inf"))}))
        journal.put(f"empty.{number}", Entry())
        journal.commit()
    shared.zero_()
    return journal


def test_disk_gives_what_memory_gives(tmp_path):
    memory = fill(Journal())
    for journal in (fill(DiskJournal(tmp_path, {})), DiskJournal(tmp_path, {})):
        assert list(journal) == list(memory) and not journal._held
        for key in memory:
            torch.testing.assert_close(journal.get(key).tensors, memory.get(key).tensors, rtol=0, atol=0)
            assert journal.info(key) == memory.get(key).info
    assert memory.get("a.2").tensors["same"].sum() == 15


def test_what_is_not_committed_is_gone(tmp_path):
    fill(DiskJournal(tmp_path, {})).put("late", Entry())
    (tmp_path / "00003.draft").write_bytes(b"half")
    assert "late" not in DiskJournal(tmp_path, {})
    assert not (tmp_path / "00003.draft").exists()


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_damaged_commit_takes_the_later_ones_along(tmp_path, damage):
    fill(DiskJournal(tmp_path, {}))
    damage(tmp_path / "00001.entries")
    assert list(DiskJournal(tmp_path, {})) == ["a.0", "empty.0"]


def test_a_run_that_finished_nothing_binds_no_other(tmp_path):
    DiskJournal(tmp_path, {"recipe": "mistyped"})
    fill(DiskJournal(tmp_path, {"recipe": "right"}))
    assert DiskJournal(tmp_path, {"recipe": "right"}).commits == 3
