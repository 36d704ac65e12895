"""An output appears whole or not at all, and replaces nothing that it should not."""

import itertools

import pytest
from support.runs import KILLED, Child, signal_at

from hf_quant_plugin import HfQuantError
from hf_quant_plugin.write.saving.staging import Staging

FILES = ("model.safetensors", "hf_quant_report.json", "config.json")


def write(output, text, **options):
    with Staging(output, **options) as staging:
        for name in FILES:
            (staging.draft() / name).write_text(text)
        staging.publish()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("replacing", [False, True])
def test_sigkill_before_each_file_operation(tmp_path, replacing):
    for step in itertools.count():
        output = tmp_path / str(step) / "out"
        if replacing:
            write(output, "old")
        result = Child(lambda s=step, o=output: (signal_at(s), write(o, "new", overwrite=replacing))[1]).result()
        assert contents(output) in ({}, dict.fromkeys(FILES, "old"), dict.fromkeys(FILES, "new"))
        if contents(output) != dict.fromkeys(FILES, "new") or (output.parent / "out.unfinished/replacing").exists():
            write(output, "new", overwrite=replacing)
            assert [path.name for path in output.parent.iterdir()] == ["out"]
        assert contents(output) == dict.fromkeys(FILES, "new")
        if result != KILLED:
            break
    assert result is None
    assert step > 10


def test_refusals_change_nothing(tmp_path, monkeypatch):
    write(tmp_path / "models" / "source", "source")
    write(tmp_path / "done", "done")
    (tmp_path / "link").symlink_to(tmp_path / "models" / "source")
    for name in ("thesis/draft.tex", "file", "taken.unfinished/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    refusals = {
        "models/source": "holds the source",
        "models/source/../source/": "holds the source",
        "link": "holds the source",
        "models": "holds the source",
        "thesis": "did not write",
        "file": "is a file",
        "file/below": "cannot be created",
        "taken": "holds other files",
        "here": "current folder",
    }
    for name, message in refusals.items():
        with pytest.raises(HfQuantError, match=message):
            write(f"{tmp_path}/{name}", "new", inputs=["team/model", tmp_path / "models" / "source"], overwrite=True)
    with pytest.raises(HfQuantError, match="--overwrite"):
        write(tmp_path / "done", "new")
    assert contents(tmp_path) == before
    assert not list(tmp_path.glob("[!t]*.unfinished"))


def test_empty_folders_missing_parents_and_links_are_fine(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "far").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "far")
    for name in ("empty", "a/b/c", "link"):
        write(tmp_path / name, name)
        assert contents(tmp_path / name) == dict.fromkeys(FILES, name)
    assert (tmp_path / "link").is_symlink()


def test_files_that_appear_during_the_run_are_not_replaced(tmp_path):
    with Staging(tmp_path / "out") as staging, pytest.raises(HfQuantError, match="did not write"):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes.txt").write_text("mine")
        staging.publish()
    assert contents(tmp_path) == {"out/notes.txt": "mine"}


@pytest.mark.filterwarnings("ignore:Your own files")
def test_overwriting_keeps_what_the_user_added(tmp_path):
    out = tmp_path / "out"
    write(out, "old")
    added = dict.fromkeys(["README.md", "rows.jsonl", ".git/HEAD", "a/b/c/d/e/adapter_model.safetensors"], "mine")
    for name, text in added.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)
    (out / "link").symlink_to(tmp_path)
    write(out, "new", overwrite=True)
    assert (out / "link").readlink() == tmp_path
    (out / "link").unlink()
    assert contents(out) == dict.fromkeys(FILES, "new") | added


@pytest.mark.parametrize("name", ["adapter_config.json", "pytorch_model.bin", "model.fp16.safetensors"])
def test_the_users_weights_beside_ours_stop_an_overwrite(tmp_path, name):
    write(tmp_path / "out", "old")
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(HfQuantError, match=name):
        write(tmp_path / "out", "new", overwrite=True)


def test_a_source_that_links_into_the_output_is_not_overwritten(tmp_path):
    write(tmp_path / "out", "old")
    (tmp_path / "source").mkdir()
    (tmp_path / "source/model.safetensors").symlink_to(tmp_path / "out/model.safetensors")
    with pytest.raises(HfQuantError, match="holds the source"):
        write(tmp_path / "out", "new", inputs=tmp_path / "source", overwrite=True)
