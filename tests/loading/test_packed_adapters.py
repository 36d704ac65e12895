"""Adapters on packed tables, experts and Conv1D layers. The reference is PEFT on the dequantized model."""

import copy

import peft
import pytest
import torch
import transformers as tf
from support import models, runs
from support.models import distance, logits

import hf_quant_plugin as hq
from hf_quant_plugin.nn.experts import split_experts

TIED = {"tie_word_embeddings": True}
CASES = {
    "trained tokens": (
        "llama",
        TIED,
        peft.LoraConfig,
        {"target_modules": ["q_proj"], "trainable_token_indices": [*range(3, 200)]},
    ),
    "tokens alone": ("llama", TIED, peft.TrainableTokensConfig, {"token_indices": [*range(3, 200)]}),
    "retrained table": (
        "llama",
        TIED,
        peft.LoraConfig,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "untied by training": (
        "llama",
        TIED,
        peft.LoraConfig,
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ),
    "scaled table": (
        "gemma3",
        TIED,
        peft.LoraConfig,
        {"target_modules": ["q_proj"], "trainable_token_indices": [*range(3, 200)]},
    ),
    "lora on the head": ("llama", TIED, peft.LoraConfig, {"target_modules": ["lm_head"]}),
    "tied lora": ("llama", TIED, peft.LoraConfig, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "conv1d": ("gpt2", {}, peft.LoraConfig, {"target_modules": "all-linear"}),
    "conv1d dora": ("gpt2", {}, peft.LoraConfig, {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d ia3": ("gpt2", {}, peft.IA3Config, {}),
    "mixtral": ("mixtral", {}, peft.LoraConfig, {"target_modules": "all-linear"}),
    "qwen3_moe": ("qwen3_moe", {}, peft.LoraConfig, {"target_modules": "all-linear"}),
}


def load(folder):
    return tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adapted(model, folder, by_peft):
    """The model with an adapter that PEFT or else transformers has loaded."""
    if by_peft:
        return peft.PeftModel.from_pretrained(model, folder)
    model.load_adapter(str(folder))
    return model


#: The edit loop runs one case of each kind of packed layer.
QUICK = ("trained tokens", "conv1d")


@pytest.fixture(
    scope="module", params=[name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def case(request, tmp_path_factory):
    """A folder with a packed model and an adapter that was trained on it, the adapted logits, and the model's kind."""
    kind, changes, config_class, settings = CASES[request.param]
    folder, model = tmp_path_factory.mktemp("packed_adapters"), models.tiny(kind, depth=1, **changes)
    hq.quantize(model, runs.NEAREST, embedding_bits=8, dataset=models.token_rows()[:2], progress=False)
    model.save_pretrained(folder / "packed")
    torch.manual_seed(0)
    model = peft.get_peft_model(load(folder / "packed"), config_class(**copy.deepcopy(settings))).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    model.save_pretrained(folder / "adapter")
    return folder, logits(model), kind


def test_an_adapter_reloads_from_its_own_folder(case):
    folder, expected, _ = case
    assert distance(logits(hq.load(folder / "adapter", dtype=torch.float32)), expected) < 1e-4


def test_an_adapter_means_what_it_means_on_the_dense_model(case):
    folder, expected, kind = case
    dense = load(folder / "packed").dequantize()
    if kind in ("mixtral", "qwen3_moe"):
        split_experts(dense)
    assert distance(logits(peft.PeftModel.from_pretrained(dense, folder / "adapter")), expected) < 1e-3


def test_an_adapter_merges_and_the_result_is_saved_whole(case, tmp_path):
    folder, expected, _ = case
    with pytest.warns(hq.FallbackWarning, match="dequantized"):
        merged = peft.PeftModel.from_pretrained(load(folder / "packed"), folder / "adapter").merge_and_unload()
    assert distance(logits(merged), expected) < 1e-3
    merged.save_pretrained(tmp_path)
    assert distance(logits(load(tmp_path)), expected) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("by_peft", [True, False])
def test_a_table_that_comes_with_an_adapter_replaces_the_packed_one(tmp_path, by_peft):
    model, dense = models.tiny("llama", depth=1, **TIED), models.tiny("llama", depth=1, **TIED)
    hq.quantize(model, runs.NEAREST, embedding_bits=8, dataset=models.token_rows()[:2], progress=False)
    model.save_pretrained(tmp_path / "packed")
    dense.model.embed_tokens.weight.data[:60] *= -1
    dense = peft.get_peft_model(dense, peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False))
    dense.save_pretrained(tmp_path / "adapter")
    with pytest.warns(hq.FallbackWarning, match="replaces the packed one"):
        model = adapted(load(tmp_path / "packed"), tmp_path / "adapter", by_peft)
    expected = adapted(models.tiny("llama", depth=1, **TIED), tmp_path / "adapter", by_peft)
    assert distance(logits(model), logits(expected)) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("by_peft", [True, False])
def test_an_adapter_of_the_shared_expert_leaves_packed_experts_alone(tmp_path, by_peft):
    models.tiny("llama4").save_pretrained(tmp_path / "dense")
    config = peft.LoraConfig(target_modules=["up_proj", "down_proj"], init_lora_weights=False)
    dense = peft.get_peft_model(load(tmp_path / "dense"), config)
    dense.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "dense")
    hq.quantize(model, runs.NEAREST, progress=False)
    model = adapted(model, tmp_path / "adapter", by_peft)
    assert not [name for name, _ in model.named_parameters() if ".experts." in name]
    assert distance(logits(model), logits(dense)) < 0.03


def test_transformers_loads_an_adapter_of_packed_mixtral(tmp_path):
    model = models.tiny("mixtral", depth=1)
    hq.quantize(model, runs.NEAREST, progress=False)
    plain = copy.deepcopy(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model.save_pretrained(tmp_path)
    plain.load_adapter(str(tmp_path))
    assert distance(logits(plain), logits(model)) < 1e-4


TOKENS = [*range(3, 200)]
HALF_QUANTIZED = {
    "head": runs.recipe(ignore=[]),
    "2-bit head": runs.recipe(scheme="W2A16", ignore=[]),
    "table": runs.recipe(targets=["Linear", "Embedding"]),
}


def half_quantized(folder, recipe="head", tied=True):
    """A model of which only the head or only the embedding is packed, as it is in memory. It is saved in `folder`."""
    model = models.tiny("llama", depth=1, tie_word_embeddings=tied)
    hq.quantize(model, HALF_QUANTIZED[recipe], progress=False)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("recipe", HALF_QUANTIZED)
def test_tokens_that_would_miss_an_untied_head_are_refused(tmp_path, recipe):
    in_memory = half_quantized(tmp_path, recipe)
    for model, config in [
        (in_memory, peft.TrainableTokensConfig(token_indices=TOKENS)),
        (load(tmp_path), peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=TOKENS)),
    ]:
        with pytest.raises(hq.UnsupportedError, match=r"lm_head was tied.*--embedding-bits"):
            peft.get_peft_model(model, config)


@pytest.mark.slow
@pytest.mark.parametrize("by_peft", [True, False])
def test_tokens_of_the_tied_dense_model_are_refused_on_the_untied_one(tmp_path, by_peft):
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=TOKENS)
    peft.get_peft_model(models.tiny("llama", depth=1, **TIED), config).save_pretrained(tmp_path / "adapter")
    half_quantized(tmp_path / "packed")
    with pytest.raises(hq.UnsupportedError, match="quantize ADAPTER"):
        adapted(load(tmp_path / "packed"), tmp_path / "adapter", by_peft)


@pytest.mark.parametrize(
    ("tied", "indices"),
    [(False, TOKENS), (True, {"embed_tokens": TOKENS, "lm_head": TOKENS})],
    ids=["never tied", "both named"],
)
def test_tokens_train_where_they_miss_no_tied_head(tmp_path, tied, indices):
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=indices)
    model = peft.get_peft_model(half_quantized(tmp_path, tied=tied), config)
    model(models.IDS, labels=models.IDS).loss.backward()
    deltas = [parameter for name, parameter in model.named_parameters() if "trainable_tokens_delta" in name]
    assert [bool(delta.grad.any()) for delta in deltas] == ([True, True] if tied else [True])


def test_tokens_that_were_trained_on_the_untied_checkpoint_itself_still_load(tmp_path):
    half_quantized(tmp_path / "packed")
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=TOKENS, inference_mode=True)
    model = peft.get_peft_model(load(tmp_path / "packed"), config)
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(hq.load(tmp_path / "adapter", dtype=torch.float32)), logits(model))
