"""`hf-quant quantize ADAPTER`, against PEFT's own model."""

import json

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import HfApi, ModelCard, constants
from support import models, runs
from support.hub import save_base
from support.models import distance, logits

import hf_quant_plugin as hq

WIDE = json.dumps(runs.NEAREST)
KINDS = {
    "plain": ("byte_llama", {}),
    "ranks": ("byte_llama", {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}),
    "dora": ("byte_llama", {"use_dora": True}),
    "tied_head": ("byte_llama", {"target_modules": ["lm_head", "q_proj"]}),
    "tied_table": ("byte_llama", {"modules_to_save": ["embed_tokens", "norm"]}),
    "tokens": ("byte_llama", {"trainable_token_indices": [5, 9, 30]}),
    "biases": ("qwen2", {"bias": "all", "target_modules": ["q_proj"]}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def adapter_of(base, folder, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(hq.load(base), peft.LoraConfig(**{"target_modules": "all-linear", **settings}))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1 * parameter.requires_grad
    model.save_pretrained(folder)
    return logits(model.eval())


@pytest.mark.parametrize("case", KINDS)
def test_the_result_is_the_adapted_model(cli, tmp_path, case):
    kind, settings = KINDS[case]
    more = {"num_experts_per_tok": 4} if case == "experts" else {}  # A changed routing would drown the rest.
    base = save_base(tmp_path / "base", models.tiny(kind, initializer_range=0.1, **more))
    expected = adapter_of(base, tmp_path / "adapter", **settings)
    result = cli("quantize", tmp_path / "adapter", "-o", tmp_path / "out", "-r", WIDE, "--eval", "--json")
    assert result.status == 0, result.err
    assert distance(logits(hq.load(tmp_path / "out")), expected) < 0.25 * distance(logits(hq.load(base)), expected)
    kl = json.loads(result.out)["quality"]["kl"]
    assert kl < 0.01 and hq.evaluate(tmp_path / "out", progress=False).kl == pytest.approx(kl)


@pytest.mark.parametrize("into_dense", [False, True])
def test_an_adapter_that_was_trained_on_a_folded_model(cli, base, data, tmp_path, into_dense):
    recipe = json.dumps(runs.recipe("RealignModifier", "W8A16"))
    assert cli("quantize", base, "-o", tmp_path / "packed", "-r", recipe, "-d", data).status == 0
    expected = adapter_of(tmp_path / "packed", tmp_path / "adapter")
    result = cli(
        "quantize", tmp_path / "adapter", "-o", tmp_path / "out", "-r", WIDE, *["--base-model", base] * into_dense
    )
    assert result.status == 0, result.err
    assert distance(logits(hq.load(tmp_path / "out")), expected) < 0.04
    assert ("already quantized" in result.out) != into_dense
    assert hq.evaluate(tmp_path / "out", progress=False).kl < 0.01


def test_the_card_credits_both(cli, base, tmp_path):
    api = HfApi()
    api.upload_folder(repo_id=api.create_repo("team/base").repo_id, folder_path=base)
    expected = adapter_of("team/base", tmp_path / "adapter")
    api.upload_folder(repo_id=api.create_repo("team/lora").repo_id, folder_path=tmp_path / "adapter")
    result = cli("quantize", "team/lora", "-r", WIDE, "--push", "team/merged")
    assert result.status == 0, result.err
    card = ModelCard.load("team/merged")
    assert (card.data.base_model, card.data.license) == (["team/lora", "team/base"], "other")
    assert "merged with the adapter [team/lora](https://huggingface.co/team/lora)" in card.text
    assert distance(logits(hq.load("team/merged")), expected) < 0.04
    assert tf.AutoTokenizer.from_pretrained("team/merged").chat_template
    assert hq.evaluate("team/merged", progress=False).kl < 0.01


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": "/gone/model"}, "--base-model"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"target_modules": ["q_proj"]}, "only in one"),
        ({"r": 3}, "merge_and_unload"),
    ],
)
def test_what_cannot_be_merged_is_refused_before_any_work(cli, base, tmp_path, changes, message):
    adapter_of(base, tmp_path / "adapter")
    runs.edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    result = cli("quantize", tmp_path / "adapter", "--dry-run")
    assert result.status == 1 and message in result.err


def test_the_folds_are_downloaded_with_the_weights(cli, base, data, tmp_path, monkeypatch):
    recipe = json.dumps(runs.recipe("RealignModifier", "W8A16"))
    assert cli("quantize", base, "-r", recipe, "-d", data, "--push", "team/folded").status == 0
    expected, model = adapter_of(base, tmp_path / "adapter"), tf.AutoModelForCausalLM.from_pretrained("team/folded")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert distance(logits(peft.PeftModel.from_pretrained(model, tmp_path / "adapter")), expected) < 0.04
