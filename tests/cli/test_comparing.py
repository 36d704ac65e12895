"""`hf-quant eval` on several models, and `--tasks` with the real lm-evaluation-harness on local questions."""

import json
import math

import numpy as np
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from support import models
from support.hub import NEAREST, WORDS, byte_tokenizer, save_base

from hf_quant_plugin import evaluate, load
from hf_quant_plugin.checkpoint.report import DataReport, Report
from hf_quant_plugin.kernels.devices.base import Device
from hf_quant_plugin.make.evaluation import harness, scores
from hf_quant_plugin.make.evaluation.samples import EvaluationData

FEW = ["--num-samples", 2, "--max-length", 24]
CHOICES = ["oxbow", "fjord", "gizmo"]
QUESTIONS = [{"question": f"{a} {b}", "choices": CHOICES, "answer": (len(a) + len(b)) % 3} for a in WORDS for b in "xy"]


@pytest.fixture
def gguf(base, cli, tmp_path):
    path = tmp_path / "tiny.gguf"
    assert cli("quantize", base, "-r", "W8A16", "-o", path, "--no-reload-check").status == 0
    return path


@pytest.mark.slow
def test_each_of_several_models_gets_its_own_figures_and_the_base_runs_once(base, packed, gguf, cli, monkeypatch):
    alone = [evaluate(each, base, num_samples=2, max_length=24, progress=False) for each in (gguf, packed)]
    passes, start = [], scores._ModelPass.__init__
    monkeypatch.setattr(scores._ModelPass, "__init__", lambda *given: passes.append(given) or start(*given))
    # The file names no base model, and takes the folder's.
    found = cli("eval", gguf, packed, *FEW, "--json").json
    assert len(passes) == 3
    assert [each["checkpoint"] for each in found] == [str(gguf), str(packed)]
    assert found[0]["file_bytes"] == gguf.stat().st_size
    for name in ("kl", "perplexity", "base_perplexity"):
        assert [each[name] for each in found] == pytest.approx([getattr(each, name) for each in alone], rel=1e-2)

    result = cli("eval", gguf, packed, *FEW, "--max-kl", math.sqrt(alone[0].kl * alone[1].kl))
    assert f"{packed} failed" in result.error
    assert str(gguf) not in result.error
    assert all(words in result.out for words in ("Base model", "nearly identical", f"{found[1]['kl']:.3g}"))


@pytest.mark.slow
def test_models_that_cannot_share_a_table_are_refused(hub, base, packed, cli, tmp_path):
    other = save_base(tmp_path / "other", models.tiny("byte_llama", vocab_size=300))
    assert f"{other} has a vocabulary of 300" in cli("eval", packed, other, "--base-model", base).error
    assert "different base models" in cli("eval", packed, other).error
    assert "given twice" in cli("eval", packed, packed).error
    assert "single checkpoint" in cli("eval", packed, other, "--revision", "v1").error


def test_rows_that_any_of_the_models_was_calibrated_on_are_left_out(data):
    def report(rows, shuffle):
        used = DataReport(source="file", name=data.name, rows=rows, tokens=0, max_length=96, shuffle=shuffle, digest="")
        return Report(data=used)

    def chosen(*reports):
        rows, _ = EvaluationData(str(data), rows=24).choose(models.tiny("byte_llama"), byte_tokenizer(), *reports)
        return {tuple(row["input_ids"][0].tolist()) for row in rows}

    first, second = report(8, shuffle=True), report(5, shuffle=False)
    assert chosen(first, None, second) == chosen(first) & chosen(second) != chosen(first)


@pytest.fixture
def task(tmp_path, monkeypatch):
    """The file of a multiple-choice task on local questions."""
    pytest.importorskip("lm_eval")
    (tmp_path / "tasks").mkdir()
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    files = {"data_files": {"test": str(tmp_path / "questions.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    config = {"task": "riddles", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    config |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    config |= {"doc_to_target": "answer", "metric_list": [{"metric": "acc", "higher_is_better": True}]}
    (tmp_path / "tasks/riddles.yaml").write_text(json.dumps(config))
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    # The harness would otherwise read its thousands of task files.
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "tasks/manager.py"))
    return tmp_path / "tasks/riddles.yaml"


@torch.no_grad()
def accuracy(model):
    """The share of questions whose right choice the model finds the most likely, give or take the near ties."""

    def likelihood(question, choice):
        ids = byte_tokenizer()(f"{question} {choice}", return_tensors="pt").input_ids
        return model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[-len(choice) - 1 :].sum()

    best = torch.tensor([[likelihood(q["question"], choice) for choice in CHOICES] for q in QUESTIONS]).topk(2)
    right = best.indices[:, 0] == torch.tensor([q["answer"] for q in QUESTIONS])
    ties = best.values[:, 0] - best.values[:, 1] < 0.01
    return pytest.approx(right.double().mean().item(), abs=ties.double().mean().item() + 1e-9)


@pytest.mark.slow
def test_task_scores_are_those_of_the_models_own_likelihoods(base, packed, gguf, task, cli, monkeypatch):
    runs, run = [], harness.Harness._run
    monkeypatch.setattr(harness.Harness, "_run", lambda *given: runs.append(given) or run(*given))
    result = cli("eval", packed, gguf, *FEW, "--tasks", task, "--json", "--quiet")
    assert (len(runs), result.err) == (3, "")
    for found, path in zip(result.json, (packed, gguf), strict=True):
        (score,) = found["task_scores"]
        assert (score["task"], score["metric"], score["questions"], score["dataset"]) == ("riddles", "acc", 20, None)
        assert (score["value"], score["base_value"]) == (accuracy(load(path, dtype="float32")), accuracy(load(base)))
        assert score["stderr"] == pytest.approx(math.sqrt(score["value"] * (1 - score["value"]) / 19))
        assert score["recovery"] == pytest.approx(score["value"] / score["base_value"])
        assert score["recovery_stderr"] is not None or score["recovery"] == 1


@pytest.mark.slow
def test_a_group_gets_one_score_and_a_model_in_memory_stays_as_it_was(base, packed, task):
    (task.parent / "more.yaml").write_text(json.dumps(json.loads(task.read_text()) | {"task": "more"}))
    group = {"group": "both", "task": ["riddles", "more"], "aggregate_metric_list": [{"metric": "acc"}]}
    (task.parent / "both.yaml").write_text(json.dumps(group))
    model = load(packed).train()
    quality = evaluate(model, base, num_samples=1, tasks="both", task_limit=5, task_shots=1, progress=False)
    assert [(score.task, score.questions, score.shots) for score in quality.task_scores] == [("both", 10, 1)]
    assert model.training


@pytest.mark.parametrize("seed", range(3))
def test_the_error_of_a_recovery_is_that_of_a_bootstrap(seed):
    random = np.random.default_rng(seed)
    of_base = random.random(400) < 0.6
    own = of_base ^ (random.random(400) < 0.1)
    picks = random.integers(400, size=(2000, 400))
    expected = (own[picks].mean(1) / of_base[picks].mean(1)).std()
    assert harness.ratio_error(own.tolist(), of_base.tolist()) == pytest.approx(expected, rel=0.1)


@pytest.mark.slow
def test_tasks_that_cannot_run_are_refused_before_the_long_work(base, task, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.make.calibration.runner.run", pytest.fail)
    command = ["quantize", base, "-o", tmp_path / "out", "-r", NEAREST]
    assert "no_such_task" in cli(*command, "--tasks", "no_such_task").error
    assert "--task-limit needs --tasks" in cli(*command, "--task-limit", 3).error
    assert "each once" in cli(*command, "--tasks", "riddles,riddles").error
    encoder = save_base(tmp_path / "encoder", tf.LlamaModel(models.tiny("byte_llama").config))
    assert "models that write text" in cli("eval", encoder, "--base-model", encoder, "--tasks", task).error
    monkeypatch.setattr(Device, "free_memory", lambda _: 1000)
    assert "whole" in cli("eval", base, "--base-model", base, "--tasks", task).error


@pytest.mark.slow
def test_scores_reach_the_card_and_a_refused_push_repeats_the_tasks(hub, base, packed, task, cli, tmp_path):
    result = cli("quantize", base, "-o", tmp_path / "out", "-r", NEAREST, "--tasks", task, "--task-limit", 19)
    assert "riddles, acc (19 questions)" in result.out
    assert cli("push", tmp_path / "out", "team/small").status == 0
    (score,) = json.loads(hub.files("team/small")["hf_quant_report.json"])["quality"]["task_scores"]
    assert not any(str(tmp_path).encode() in content for content in hub.files("team/small").values())
    card = ModelCard(hub.files("team/small")["README.md"].decode())
    indexed = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert (indexed["acc"], indexed["acc_stderr"]) == (score["value"], score["stderr"])
    assert indexed["acc_recovery"] == score["recovery"]
    assert f"| riddles | acc | 19 | {score['base_value']:.3f} ± " in card.text

    error = cli("push", packed, "other/small", "--tasks", task, "--task-limit", 6).error
    assert f"--tasks {task} --task-limit 6" in error
