"""Several processes on loopback, as torchrun would start them."""

import os
import signal
from functools import partial

import pytest
import torch
from support.models import saved, token_rows
from support.runs import KILLED, NEAREST, assert_same_checkpoint, on_ranks, recipe, run, signal_at, tensors_in

from hf_quant_plugin import HfQuantError, load
from hf_quant_plugin.make.calibration.engine.resume import DiskResumeState, ResumeEntry
from hf_quant_plugin.utils.ranks import RankError, Ranks, is_first_rank

pytestmark = pytest.mark.slow


def kl(folder, base):
    ids = torch.stack(token_rows(64, 48, seed=9))
    own, wanted = (load(path, dtype=torch.float32)(ids).logits.detach().log_softmax(-1) for path in (folder, base))
    return (wanted.exp() * (wanted - own)).sum(-1).mean().item()


def test_collectives():
    def work(rank):
        with Ranks.from_environment("cpu") as ranks:
            total, peak = torch.arange(6.0).reshape(2, 3).T * (rank + 1), torch.tensor([rank, -rank]).bfloat16()
            ranks.sum_(total)
            ranks.max_(peak)
            odd = {"none": torch.empty(0, 3), "fp8": torch.ones(rank + 1).to(torch.float8_e4m3fn)}
            entries = ranks.gather(ResumeEntry({**odd, "flag": torch.tensor(rank == 1)}, {"rank": (rank, None)}))
            seen = [({name: t.float().tolist() for name, t in e.tensors.items()}, e.info) for e in entries]
            return total.tolist(), peak.tolist(), seen, ranks.on_first(lambda: rank)

    seen = [({"none": [], "fp8": [1] * (r + 1), "flag": r == 1}, {"rank": (r, None)}) for r in range(3)]
    assert on_ranks(3, work) == [([[0, 18], [6, 24], [12, 30]], [2, 0], seen, 0)] * 3


def test_two_ranks_are_as_accurate_as_one(tmp_path):
    """Another order of sums gives other codes. In a narrow model, that alone moves the KL by several percent.

    NVFP4 takes every step that W4A16 takes, and balancing and static input scales too.
    """
    source, rows = saved(tmp_path / "dense", hidden_size=128, intermediate_size=256), token_rows(8, 48)
    run(source, tmp_path / "one", "NVFP4", dataset=rows)
    report, other = on_ranks(2, lambda _: run(source, tmp_path / "two", "NVFP4", dataset=rows))
    assert other is None
    assert report.data.rows == 8
    assert "Calibrated on 2 ranks." in report.notes
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "one", "two"]
    assert kl(tmp_path / "two", source) == pytest.approx(kl(tmp_path / "one", source), rel=0.1)


@pytest.mark.parametrize("chosen", [NEAREST, recipe(scheme="W4A16_ASYM")], ids=["symmetric", "packed zero points"])
def test_rounding_to_nearest_is_the_same_on_two_ranks(tmp_path, chosen):
    source = saved(tmp_path / "dense", hidden_size=128, intermediate_size=384, num_hidden_layers=1)
    run(source, tmp_path / "one", chosen)
    assert on_ranks(2, lambda _: run(source, tmp_path / "two", chosen))[1] is None
    assert_same_checkpoint(tmp_path / "two", tmp_path / "one")


@pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")
@pytest.mark.parametrize("chosen", ["NVFP4", recipe("GPTQModifier", "FP8")], ids=["NVFP4", "FP8"])
def test_more_ranks_than_rows_with_experts_that_get_no_token(tmp_path, chosen):
    source, rows = saved(tmp_path / "source", "qwen3_moe", num_hidden_layers=1), token_rows(1, 1)
    run(source, tmp_path / "one", chosen, dataset=rows)
    report, other = on_ranks(2, lambda _: run(source, tmp_path / "two", chosen, dataset=rows))
    assert other is None
    assert report.layers
    one, two = tensors_in(tmp_path / "one"), tensors_in(tmp_path / "two")
    (name,) = (name for name in one if "layers.0.self_attn.q_proj.input" in name)
    assert torch.equal(one[name], two[name])


def test_a_dead_rank_ends_the_run_which_then_resumes(source, tmp_path):
    """One rank dies in the first attempt, and the other in the second, which has resumed the first."""

    def dying(victim, rank):
        commit = DiskResumeState.commit

        def commit_and_die(resume_state):
            commit(resume_state)
            if rank == victim and resume_state.commits >= 2:
                signal_at(3, signal.SIGKILL)

        DiskResumeState.commit = commit_and_die
        return run(source, tmp_path / "out")

    for victim in (1, 0):
        results = on_ranks(2, partial(dying, victim))
        assert results[victim] == KILLED
        assert isinstance(results[1 - victim], RankError)
        assert "resume" in str(results[1 - victim])
        assert not (tmp_path / "out").exists()
    resumed, _ = on_ranks(2, lambda _: run(source, tmp_path / "out"))
    assert any("Resumed" in note for note in resumed.notes)
    on_ranks(2, lambda _: run(source, tmp_path / "whole"))
    assert_same_checkpoint(tmp_path / "out", tmp_path / "whole")


def test_every_rank_hears_of_a_refusal(source, tmp_path):
    different_data = on_ranks(2, lambda rank: run(source, tmp_path / "out", dataset=token_rows(seed=rank)))
    different_disks = on_ranks(2, lambda rank: run(source, tmp_path / str(rank) / "out"))
    for errors, message in ((different_data, "different data"), (different_disks, "file system that all share")):
        assert all(isinstance(error, HfQuantError) and message in str(error) for error in errors), errors


def test_a_stray_world_size_is_explained(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with pytest.raises(RankError, match="set WORLD_SIZE=1"):
        Ranks.from_environment("cpu")
    monkeypatch.delenv("WORLD_SIZE")
    monkeypatch.setenv("PMI_SIZE", "2")
    assert Ranks.from_environment("cpu").size == 1


def test_ranks_that_accelerate_starts_with_mpi():
    def work(_):
        os.environ.update(PMI_SIZE=os.environ.pop("WORLD_SIZE"), PMI_RANK=os.environ.pop("RANK"))
        with Ranks.from_environment("cpu") as ranks:
            return ranks.gather((ranks.rank, is_first_rank()))

    assert on_ranks(2, work) == [[(0, True), (1, False)]] * 2
