"""What an interrupted or a concurrent write of a GGUF file leaves on disk."""

import os
import shutil

import gguf
import pytest
from support.exports import export, saved, tiny

from hf_quant_plugin.errors import OutputError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dense") / "model", tiny("llama"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def during_the_write(monkeypatch, action):
    """Run `action` once, when the next file has its header and no tensor."""
    write = gguf.GGUFWriter.write_tensor_data

    def act_first(*arguments):
        monkeypatch.undo()
        action()
        write(*arguments)

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", act_first)


@pytest.fixture
def killed(model, tmp_path, monkeypatch):
    """A copy of the output's folder in the middle of a write, which is what a kill leaves."""
    during_the_write(monkeypatch, lambda: shutil.copytree(tmp_path / "running", tmp_path / "killed"))
    export(model, tmp_path / "running/model.gguf")
    assert names_in(tmp_path / "killed") == ["model.gguf.unfinished"]
    return tmp_path / "killed"


def test_the_same_command_removes_what_a_killed_write_left(model, killed):
    export(model, killed / "model.gguf")
    assert names_in(killed) == ["model.gguf"]


def test_a_leftover_goes_even_if_the_file_was_finished(model, killed):
    (killed / "model.gguf").write_text("finished")
    with pytest.raises(OutputError, match="exists"):
        export(model, killed / "model.gguf")
    assert names_in(killed) == ["model.gguf"]


def test_a_second_run_is_refused_and_does_not_disturb_the_first(model, tmp_path, monkeypatch):
    def second_run():
        with pytest.raises(OutputError, match="Another run is writing"):
            export(model, tmp_path / "model.gguf")

    expected = export(model, tmp_path / "alone/model.gguf").path.read_bytes()
    during_the_write(monkeypatch, second_run)
    assert export(model, tmp_path / "model.gguf").path.read_bytes() == expected


def test_a_users_folder_of_the_drafts_name_is_kept(model, tmp_path):
    (tmp_path / "model.gguf.unfinished").mkdir()
    (tmp_path / "model.gguf.unfinished/notes.txt").write_text("mine")
    with pytest.raises(OutputError, match="holds other files"):
        export(model, tmp_path / "model.gguf")
    assert (tmp_path / "model.gguf.unfinished/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("command", ["convert", "quantize"])
def test_a_name_that_is_not_utf8_is_refused_before_any_work(cli, model, tmp_path, command):
    (tmp_path / "out").mkdir()
    assert "not UTF-8" in cli(command, model, "-o", tmp_path / "out" / os.fsdecode(b"caf\xe9.gguf")).error
    assert not names_in(tmp_path / "out")
