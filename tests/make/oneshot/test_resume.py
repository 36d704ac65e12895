"""A run that is stopped, in any way and at any point, goes on to the same tensors."""

import os
import random
import shutil
import signal

import pytest
from support.models import saved, token_rows
from support.runs import KILLED, NEAREST, Child, assert_same_checkpoint, recipe, rewrite, run, signal_at, smoothed

from hf_quant_plugin import HfQuantError
from hf_quant_plugin.make.calibration import runner
from hf_quant_plugin.make.calibration.engine.resume import DiskResumeState
from hf_quant_plugin.make.calibration.passes import quantization
from hf_quant_plugin.make.oneshot import streamed

pytestmark = pytest.mark.slow


def stop_after(commits, monkeypatch, error=KeyboardInterrupt):
    commit = DiskResumeState.commit

    def commit_and_stop(resume_state):
        commit(resume_state)
        if resume_state.commits >= commits:
            raise error

    monkeypatch.setattr(DiskResumeState, "commit", commit_and_stop)


def interrupted(commits, *args, **kwargs):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(commits, patch)
        run(*args, **kwargs)


def assert_absent_or_whole(output, expected):
    for config in output.parent.rglob("config.json"):
        if config.parent == output:
            assert_same_checkpoint(output, expected)
        else:
            assert (config.parent / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert not output.exists() or (output / "hf_quant_report.json").exists()


def assert_finishes(source, output, expected, **options):
    if (output.parent / "out.unfinished/replacing").exists() or not output.exists():
        assert Child(lambda: run(source, output, **options)).result().layers
        assert [path.name for path in output.parent.iterdir()] == ["out"]
    assert_same_checkpoint(output, expected)


@pytest.mark.parametrize("seed", range(2))
def test_sigkill_again_and_again_at_random_file_operations(source, uninterrupted, tmp_path, seed):
    """Reads count too, so most kills fall in the middle of a block."""
    chance, output = random.Random(seed), tmp_path / "out"
    for limit in (100, 200, 200):
        step = chance.randrange(limit)
        result = Child(lambda step=step: (signal_at(step), run(source, output))[1]).result()
        assert_absent_or_whole(output, uninterrupted)
        assert result == KILLED or result.layers
        if output.exists():
            break
    assert_finishes(source, output, uninterrupted)


def test_ctrl_c_keeps_finished_blocks(source, uninterrupted, tmp_path):
    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal_at(3, signal.SIGINT, ("os.rename",))
        run(source, tmp_path / "out")

    assert isinstance(Child(work).result(), KeyboardInterrupt)
    assert len(list(tmp_path.glob("out.unfinished/journal/*.entries"))) == 2
    assert_absent_or_whole(tmp_path / "out", uninterrupted)
    assert_finishes(source, tmp_path / "out", uninterrupted)


def test_finished_blocks_are_not_solved_again(source, tmp_path, monkeypatch):
    gptq = recipe("GPTQModifier")
    interrupted(2, source, tmp_path / "out", gptq)
    solved, solve = [], quantization.solve

    def counting(session, layers, *args, **kwargs):
        solved.extend(layer.name for layer in layers)
        return solve(session, layers, *args, **kwargs)

    monkeypatch.setattr(quantization, "solve", counting)
    report = run(source, tmp_path / "out", gptq)
    assert len(solved) == 7
    assert all(name.startswith("model.layers.2.") for name in solved)
    assert len(report.layers) == 21
    assert any("Resumed" in note for note in report.notes)


RECIPES = {
    "static scales and cache": recipe("GPTQModifier", "FP8", kv_cache_scheme={"num_bits": 8, "type": "float"}),
    "smoothing": smoothed(recipe(scheme="W8A8")),
    "teq": recipe("TEQModifier", steps=2),
}


@pytest.mark.parametrize("name", RECIPES)
def test_other_recipes_resume_after_every_step(tmp_path, name):
    source = saved(tmp_path / "source")
    run(source, tmp_path / "whole", RECIPES[name])
    for commits in range(1, 20):
        with pytest.MonkeyPatch.context() as patch:
            stop_after(commits, patch)
            try:
                run(source, tmp_path / "out", RECIPES[name])
                break
            except KeyboardInterrupt:
                pass
    assert commits > 1
    assert_same_checkpoint(tmp_path / "out", tmp_path / "whole")


def test_self_written_text_is_kept(source, tmp_path, monkeypatch):
    options = {"dataset": None, "num_samples": 2, "max_length": 8}
    run(source, tmp_path / "whole", **options)
    interrupted(2, source, tmp_path / "out", **options)
    monkeypatch.setattr(runner, "generate_rows", lambda *_, **__: pytest.fail("the text was written again"))
    run(source, tmp_path / "out", **options)
    assert_same_checkpoint(tmp_path / "out", tmp_path / "whole")


def test_state_of_another_run_is_refused_and_kept(source, tmp_path, monkeypatch):
    output, other = tmp_path / "out", shutil.copytree(source, tmp_path / "other")
    interrupted(1, source, output)
    state = {path: path.read_bytes() for path in tmp_path.glob("out.unfinished/journal/*")}
    rewrite(other, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"][3, 5].add_(1) is None)
    changes = {
        "model": {"source": other},
        "recipe": {"recipe": NEAREST},
        "recipe.": {"group_size": 16},
        "calibration data": {"dataset": token_rows(seed=1)},
        "calibration data.": {"max_length": 23},
        "seed": {"seed": 1, "overwrite": True},
    }
    for word, change in changes.items():
        with pytest.raises(HfQuantError, match=f"differs from this one in its {word}.*delete that folder"):
            run(**{"source": source, "output": output, **change})
    with monkeypatch.context() as patch, pytest.raises(HfQuantError, match="in its version"):
        patch.setattr(streamed, "__version__", "99")
        run(source, output)
    assert state == {path: path.read_bytes() for path in tmp_path.glob("out.unfinished/journal/*")}
    # The same weights in another place are the same model.
    assert any("Resumed" in note for note in run(shutil.copytree(source, tmp_path / "moved"), output).notes)


@pytest.mark.parametrize(("limit", "budget"), [(3_000, None), (20_000, None), (20_000, 0)])
def test_full_disk(source, uninterrupted, tmp_path, limit, budget):
    """The limit on a file's size strikes the journal, the shard, or the spilled activations."""
    resource = pytest.importorskip("resource")
    options = {"memory_budget": budget} | ({"dataset": token_rows(16, 32)} if budget == 0 else {})

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        run(source, tmp_path / "out", **options)

    error = Child(work).result()
    assert isinstance(error, HfQuantError)
    assert "disk is full" in str(error)
    assert "same command" in str(error)
    assert not list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("*.safetensors"))
    assert ("Finished blocks are kept" in str(error)) == any(tmp_path.rglob("*.entries"))
    assert_finishes(source, tmp_path / "out", uninterrupted)


def test_second_run_at_one_folder_is_refused_and_does_no_harm(source, uninterrupted, tmp_path):
    (reached, signal_reached), (go_on, signal_go_on) = os.pipe(), os.pipe()

    def wait(*_):
        os.write(signal_reached, b".")
        os.read(go_on, 1)

    first = Child(lambda: run(source, tmp_path / "out", finish=wait))
    os.close(signal_reached)
    assert os.read(reached, 1)
    for other in ("W4A16", NEAREST):
        with pytest.raises(HfQuantError, match="Another run is writing"):
            run(source, tmp_path / "out", other, overwrite=True)
    os.write(signal_go_on, b".")
    assert first.result().layers
    assert_finishes(source, tmp_path / "out", uninterrupted)


def test_failure_of_the_last_step_leaves_no_model_and_loses_no_work(source, tmp_path, monkeypatch):
    def fail(folder, report):
        raise RuntimeError("no card")

    with pytest.raises(RuntimeError, match="no card"):
        run(source, tmp_path / "out", NEAREST, finish=fail)
    assert not list(tmp_path.rglob("config.json"))
    monkeypatch.setattr(quantization, "solve", lambda *_: pytest.fail("solved again"))
    assert len(run(source, tmp_path / "out", NEAREST).layers) == 21
