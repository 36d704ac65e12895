"""The script behind `make test-gpu`, at toy sizes."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("gpu_report")


def test_it_prints_one_table_with_every_figure(report, monkeypatch, capsys):
    monkeypatch.setattr(report, "run_tests", lambda *_: [])
    # This leaves out only the compiled model, which takes longest.
    with monkeypatch.context() as patch:
        patch.setattr(report.time, "monotonic", lambda: 0)
        status = report.main(["--toy", "--minutes", "2"])
    table = capsys.readouterr().out
    rows = {cells[1].strip(): cells[2:5] for cells in (line.split("|") for line in table.splitlines())}
    assert status == 0, table
    with_goals = {figure for figure, (_, _, met) in rows.items() if met.strip() in ("yes", "no")}
    assert with_goals >= {"W4A16, 1 row", "W4A16, 16 rows", "W8A8, 1 row", "FP8_DYNAMIC, 1 row", "The default recipe"}
    assert with_goals >= {"W4A16, the worst number of rows", "Decoding with 1 of 32 blocks, recorded"}
    assert "left out" in rows["Decoding, compiled"][0]


def test_without_a_gpu_it_names_the_target_that_needs_none(report, monkeypatch, capsys):
    monkeypatch.setattr(report.torch.accelerator, "current_accelerator", lambda **_: None)
    with pytest.raises(SystemExit, match="2"):
        report.main([])
    assert "make test-devices" in capsys.readouterr().err


def test_it_counts_and_names_the_tests_that_fail(report, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "tests/test_some.py").write_text("def test_good():\n    pass\n\n\ndef test_bad():\n    assert False\n")
    summary, failure = report.run_tests(["-n=1", str(tmp_path)], 120)
    assert summary.measured.startswith("1 passed, 1 failed")
    assert summary.met == "failed"
    assert failure.measured == "tests/test_some.py::test_bad"
