"""Training a packed model: under DistributedDataParallel, and without an adapter."""

import copy

import peft
import pytest
import torch
import transformers as tf
from support import models, packing, runs
from support.models import IDS
from torch import nn

import hf_quant_plugin as hq
from hf_quant_plugin.formats.presets import PRESETS

pytestmark = pytest.mark.slow

ROWS = [{"input_ids": row, "labels": row} for row in IDS]
LORA = {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"], "init_lora_weights": False}


def trainer(model, folder):
    settings = {"max_steps": 1, "report_to": [], "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    return tf.Trainer(model, tf.TrainingArguments(folder, **settings), train_dataset=ROWS)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner, self.scale = model, nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss * self.scale}


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper])
def test_training_without_an_adapter_is_refused(int4_folder, tmp_path, wrap):
    with pytest.raises(hq.UnsupportedError, match=r"adapter.*dequantize"):
        trainer(wrap(hq.load(int4_folder)), tmp_path).train()


def with_added_adapter(model):
    model.add_adapter(peft.LoraConfig(**LORA))
    return model


@pytest.mark.parametrize(
    "prepare",
    [
        with_added_adapter,
        lambda model: peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)),
        lambda model: model.dequantize(),
        lambda model: Wrapper(model.requires_grad_(False)),
    ],
    ids=["add_adapter", "prompt", "dequantized", "frozen_inside"],
)
def test_a_model_with_something_to_train_is_trained(int4_folder, tmp_path, prepare):
    assert trainer(prepare(hq.load(int4_folder)), tmp_path).train().global_step == 1


def adapted(kind, preset, seed):
    """An adapter on a packed model whose weights depend on `seed`."""
    model = packing.pack(models.tiny(kind, seed=seed, num_hidden_layers=1), PRESETS[preset], backend="auto")
    return peft.get_peft_model(model, peft.LoraConfig(**LORA)).train()


def gradient(model, ids):
    model.zero_grad()
    model(input_ids=ids, labels=ids).loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])


@pytest.mark.parametrize(
    ("kind", "preset"),
    [
        ("llama", "NVFP4"),
        ("llama", "MXFP8"),
        ("llama", "W8A8"),
        ("qwen3_moe", "FP8_DYNAMIC"),
        ("llama4", "NVFP4A16"),
    ],
)
def test_two_ranks_get_the_mean_gradient_of_the_first_ranks_model(kind, preset):
    rows = IDS[:, None, :2]  # so few tokens leave some experts idle

    def work(rank):
        model = adapted(kind, preset, seed=rank)
        alone = copy.deepcopy(model)
        expected = (gradient(alone, rows[0]) + gradient(alone, rows[1])) / 2
        torch.distributed.init_process_group("gloo")
        parallel = nn.parallel.DistributedDataParallel(model)
        gradient(parallel, rows[rank])  # A gradient that is missing shows only in the next step.
        return gradient(parallel, rows[rank]).numpy(), expected.numpy()

    (first, expected), (second, _) = runs.on_ranks(2, work)
    assert first == pytest.approx(expected, abs=1e-6)
    assert second == pytest.approx(expected, abs=1e-6)
