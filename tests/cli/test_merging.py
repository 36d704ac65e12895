"""`hf-quant quantize ADAPTER`, against PEFT's own model."""

import copy
import functools
import json

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import HfApi, ModelCard, constants
from safetensors.torch import load_file, save_file
from support import models, packing, runs
from support.hub import save_base
from support.models import IDS, distance, logits
from support.other_formats import write_mxfp4

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.adapter_source import with_adapter
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.loading.adapters.outline import MERGEABLE_TYPES
from hf_quant_plugin.loading.streaming import open_dense

pytestmark = pytest.mark.slow

WIDE = json.dumps(runs.NEAREST)
KINDS = {
    "tied_head": ("byte_llama", {"target_modules": ["lm_head", "q_proj"]}),
    "tokens": ("byte_llama", {"trainable_token_indices": [5, 9, 30]}),
    "experts": ("mixtral", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
}


def trained(model, folder, config=peft.LoraConfig, **settings):
    """The model with an adapter whose trainable tensors have all moved, and which is saved in `folder`."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config(**{"target_modules": "all-linear", **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(folder)
    return model.eval()


def adapter_of(base, folder, **settings):
    return logits(trained(hq.load(base), folder, **settings))


def merged(adapter, base):
    """The dense model that `hf-quant quantize ADAPTER --base-model BASE` reads, before any rounding."""
    opened = open_dense(with_adapter(CheckpointSource.of(adapter), CheckpointSource.of(base)))
    for name, parameter in opened.model.named_parameters():
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(opened.weights.read(name)))
    return opened.model


def rename_tensors(adapter, old, new):
    path = adapter / "adapter_model.safetensors"
    tensors = {name.replace(old, new): tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    save_file(tensors, path)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives the folder of a tiny model: packed, or dense with the same weights."""

    @functools.cache
    def both(kind):
        folder = tmp_path_factory.mktemp(kind)
        model = models.tiny(
            kind, models.NARROW, initializer_range=0.1, **({"tie_word_embeddings": True} if kind == "llama" else {})
        )
        packing.pack(model, ignore=("lm_head", "re:.*router")).save_pretrained(folder / "packed")
        model.dequantize().save_pretrained(folder / "dense")
        return folder

    return lambda kind, form="dense": both(kind) / form


FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "1.mlp.experts.down_proj"]}
TABLE = {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
TOKENS = {"target_modules": ["q_proj"], "trainable_token_indices": list(range(3, 50))}


@pytest.mark.parametrize(
    ("kind", "trained_on", "into", "settings"),
    [
        ("gpt_oss", "dense", "dense", FUSED),
        ("gpt_oss", "dense", "packed", FUSED),
        ("mixtral", "dense", "dense", FUSED),
        ("mixtral", "dense", "packed", FUSED),
        ("gpt_oss", "packed", "dense", {}),
        ("gpt_oss", "packed", "packed", {"target_modules": ["up_proj"], "bias": "all"}),
        ("mixtral", "packed", "packed", {}),
        ("qwen3_moe", "dense", "packed", {}),
        ("qwen3_moe", "packed", "dense", {"target_modules": ["up_proj"], "modules_to_save": ["gate"]}),
        ("gpt2", "dense", "packed", {"fan_in_fan_out": True}),
        ("gpt2", "packed", "dense", {"target_modules": ["c_attn"], "modules_to_save": ["mlp"]}),
        ("llama", "packed", "dense", TABLE | {"modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", "packed", "packed", TABLE | {"ensure_weight_tying": True}),
        ("llama", "packed", "packed", TOKENS),
    ],
)
def test_an_adapter_merges_into_either_form_of_its_base(stored, tmp_path, kind, trained_on, settings, into):
    expected = adapter_of(stored(kind, trained_on), tmp_path, **settings)
    assert distance(logits(merged(tmp_path, stored(kind, into))), expected) < 1e-4


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"use_dora": True},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"layers_to_transform": [1], "target_modules": ["q_proj"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        TOKENS | {"target_modules": ["lm_head"]},
    ],
    ids="-".join,
)
def test_each_form_of_lora_merges(stored, tmp_path, settings):
    expected = adapter_of(stored("llama"), tmp_path, **settings)
    assert distance(logits(merged(tmp_path, stored("llama"))), expected) < 1e-4


TYPE_SETTINGS = {
    "ADALORA": {"total_step": 5},
    "C3A": {"block_size": 16},
    "FOURIERFT": {"n_frequency": 100},
    "IA3": {"feedforward_modules": ["o_proj"]},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 8},
    "OFT": {"oft_block_size": 8},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 4},
    "TRAINABLE_TOKENS": {"target_modules": None, "token_indices": list(range(3, 50))},
    "VBLORA": {"vector_length": 16},
    "WAVEFT": {"n_frequency": 100},
}


def adapter_of_type(base, folder, name):
    if (config := peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(name)) is None:
        pytest.skip(f"this release of PEFT has no {name}")
    return adapter_of(
        base, folder, config=config, **{"target_modules": ["q_proj", "o_proj"], **TYPE_SETTINGS.get(name, {})}
    )


@pytest.mark.parametrize("name", MERGEABLE_TYPES)
def test_each_type_of_adapter_merges(stored, tmp_path, name):
    expected = adapter_of_type(stored("llama"), tmp_path, name)
    assert distance(logits(merged(tmp_path, stored("llama"))), expected) < 1e-4


@pytest.mark.parametrize("name", ["FROD", "LILY"])
def test_a_type_that_needs_the_whole_base_or_has_no_merge_is_refused(stored, tmp_path, name):
    adapter_of_type(stored("llama"), tmp_path, name)
    with pytest.raises(hq.UnsupportedError, match=f"(?i)its type is {name}"):
        merged(tmp_path, stored("llama"))


def test_an_adapter_of_fused_experts_merges_into_mxfp4(tmp_path):
    (tmp_path / "base").mkdir()
    base = write_mxfp4(tmp_path / "base")
    expected = logits(trained(hq.load(base).dequantize(), tmp_path / "adapter", **FUSED))
    assert distance(logits(merged(tmp_path / "adapter", base)), expected) < 1e-4


def test_the_packed_head_that_peft_saves_beside_its_adapter_is_not_taken_for_a_weight(tmp_path):
    packed = packing.pack(models.tiny("llama", models.NARROW), PRESETS["FP8_DYNAMIC"], (), quantize_activations=False)
    copy.deepcopy(packed).dequantize().save_pretrained(tmp_path / "dense")
    expected = logits(trained(packed, tmp_path / "adapter", target_modules=["lm_head"]))
    assert distance(logits(merged(tmp_path / "adapter", tmp_path / "dense")), expected) < 1e-4


def test_a_saved_buffer_is_merged(tmp_path):
    models.tiny("glm4_moe", models.NARROW).save_pretrained(tmp_path / "dense")
    model = trained(
        hq.load(tmp_path / "dense"), tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["gate"]
    )
    model.model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.arange(4.0))
    model.save_pretrained(tmp_path / "adapter")
    router = merged(tmp_path / "adapter", tmp_path / "dense").model.layers[1].mlp.gate
    assert router.e_score_correction_bias.tolist() == [0, 1, 2, 3]


def by_name(prefix):
    """Settings that hold whole names, which differ from class to class."""
    return {
        "target_modules": rf"{prefix}layers\.\d\.mlp\.up_proj",
        "alpha_pattern": {f"^{prefix}layers.1.mlp.up_proj": 40},
    }


@pytest.mark.parametrize(
    ("kind", "saved_as", "trained_as", "prefix"),
    [
        ("llama", tf.AutoModelForCausalLM, tf.AutoModel, ""),
        ("llama", tf.AutoModel, tf.AutoModelForCausalLM, "model."),
        ("qwen3_5_4b", tf.AutoModelForImageTextToText, tf.AutoModelForCausalLM, "model."),
        ("qwen3_5_4b", tf.AutoModelForImageTextToText, tf.AutoModel, "language_model."),
    ],
)
def test_an_adapter_of_another_class_merges(tmp_path, kind, saved_as, trained_as, prefix):
    models.tiny(kind, depth=4, tie_word_embeddings=True).save_pretrained(tmp_path / "whole")
    saved_as.from_pretrained(tmp_path / "whole").save_pretrained(tmp_path / "base")
    adapted = trained(trained_as.from_pretrained(tmp_path / "base"), tmp_path / "adapter", **by_name(prefix))
    result = merged(tmp_path / "adapter", tmp_path / "base")
    with torch.no_grad():
        actual, expected = (model.get_decoder()(IDS).last_hidden_state for model in (result, adapted))
    assert distance(actual, expected) < 1e-4


def test_an_adapter_with_the_older_names_of_a_vision_model_merges(tmp_path):
    models.tiny("llava").save_pretrained(tmp_path / "base")
    expected = adapter_of(tmp_path / "base", tmp_path / "adapter", **by_name("model.language_model."))
    rename_tensors(tmp_path / "adapter", "model.language_model.", "language_model.model.")
    runs.edit_json(tmp_path / "adapter/adapter_config.json", **by_name("language_model.model."))
    assert distance(logits(merged(tmp_path / "adapter", tmp_path / "base")), expected) < 1e-4


def test_an_adapter_with_the_older_names_of_experts_merges(stored, tmp_path):
    expected = adapter_of(
        stored("mixtral", "packed"), tmp_path, target_modules=["gate_proj"], target_parameters=["gate.weight"]
    )
    rename_tensors(tmp_path, ".gate_proj.", ".w1.")
    rename_tensors(tmp_path, ".mlp.", ".block_sparse_moe.")
    runs.edit_json(tmp_path / "adapter_config.json", target_modules=["w1", "gate"], target_parameters=None)
    assert distance(logits(merged(tmp_path, stored("mixtral"))), expected) < 1e-4


@pytest.mark.parametrize(("kind", "settings"), [("mixtral", FUSED), ("llava", by_name("model.language_model."))])
def test_an_adapter_that_transformers_saved_merges(tmp_path, kind, settings):
    models.tiny(kind).save_pretrained(tmp_path / "base")
    model = hq.load(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(**settings, init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert distance(logits(merged(tmp_path / "adapter", tmp_path / "base")), logits(model.eval())) < 1e-4


def test_an_adapter_that_fits_an_encoder_and_a_decoder_goes_by_its_class(tmp_path):
    models.tiny("bart", models.NARROW).save_pretrained(tmp_path / "base")
    settings = {"target_modules": r".*self_attn\.v_proj"}
    encoder = trained(hq.load(tmp_path / "base").get_encoder(), tmp_path / "adapter", **settings)
    assert (
        distance(
            logits(merged(tmp_path / "adapter", tmp_path / "base").get_encoder(), {"input_ids": IDS}),
            logits(encoder, {"input_ids": IDS}),
        )
        < 1e-4
    )
    runs.edit_json(tmp_path / "adapter/adapter_config.json", auto_mapping=None)
    with pytest.raises(hq.UnsupportedError, match="more than one part"):
        merged(tmp_path / "adapter", tmp_path / "base")


@pytest.mark.parametrize("layers", [1, 3])
def test_a_base_with_another_number_of_blocks_is_refused(stored, tmp_path, layers):
    adapter_of(stored("llama"), tmp_path / "adapter", target_modules=["q_proj"])
    models.tiny("llama", models.NARROW, num_hidden_layers=layers).save_pretrained(tmp_path / "other")
    with pytest.raises(hq.UnsupportedError, match=r"layers\.[12]"):
        merged(tmp_path / "adapter", tmp_path / "other")


def test_an_adapter_of_a_bitsandbytes_base_is_told_the_option(cli, tmp_path):
    models.tiny("llama", models.NARROW).save_pretrained(tmp_path / "base")
    adapter_of(tmp_path / "base", tmp_path / "adapter")
    runs.edit_json(tmp_path / "base/config.json", quantization_config={"quant_method": "bitsandbytes"})
    assert "--base-model" in cli("quantize", tmp_path / "adapter", "--dry-run").err


@pytest.mark.parametrize(
    ("kind", "trained_on", "settings"),
    [
        ("llama", "folded", {"use_dora": True, "modules_to_save": ["input_layernorm"]}),
        ("gpt2", "folded", {"bias": "all"}),
        ("llama", "dense", {"config": peft.LoHaConfig}),
        ("qwen3_moe", "dense", FUSED),
    ],
)
def test_any_adapter_merges_into_a_base_with_other_folds(tmp_path, kind, trained_on, settings):
    model = models.tiny(kind, models.NARROW, initializer_range=0.1)
    model.save_pretrained(tmp_path / "dense")
    hq.quantize(model, {"SmoothQuantModifier": {}}, dataset=models.token_rows(), progress=False)
    model.save_pretrained(tmp_path / "folded")
    expected = adapter_of(tmp_path / trained_on, tmp_path / "adapter", **settings)
    other = "dense" if trained_on == "folded" else "folded"
    assert distance(logits(merged(tmp_path / "adapter", tmp_path / other)), expected) < 1e-4


@pytest.mark.parametrize("case", KINDS)
def test_the_result_is_the_adapted_model(cli, tmp_path, case):
    kind, settings = KINDS[case]
    more = {"num_experts_per_tok": 4} if case == "experts" else {}  # A changed routing would drown the rest.
    base = save_base(tmp_path / "base", models.tiny(kind, depth=1, initializer_range=0.1, **more))
    expected = adapter_of(base, tmp_path / "adapter", **settings)
    result = cli("quantize", tmp_path / "adapter", "-o", tmp_path / "out", "-r", WIDE, "--eval", "--json")
    assert result.status == 0, result.err
    assert distance(logits(hq.load(tmp_path / "out")), expected) < 0.25 * distance(logits(hq.load(base)), expected)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["tie_word_embeddings"] == (case == "tokens")
    kl = json.loads(result.out)["quality"]["kl"]
    assert kl < 0.01
    assert hq.evaluate(tmp_path / "out", progress=False).kl == pytest.approx(kl)


@pytest.mark.parametrize("into_dense", [False, True])
def test_an_adapter_that_was_trained_on_a_folded_model(cli, base, data, tmp_path, into_dense):
    recipe = json.dumps(runs.recipe("RealignModifier", "W8A16"))
    assert cli("quantize", base, "-o", tmp_path / "packed", "-r", recipe, "-d", data).status == 0
    expected = adapter_of(tmp_path / "packed", tmp_path / "adapter")
    other_base = ["--base-model", base] if into_dense else []
    result = cli("quantize", tmp_path / "adapter", "-o", tmp_path / "out", "-r", WIDE, *other_base)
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
    assert (card.data.base_model, card.data.license) == ("team/lora", "other")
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
    assert result.status == 1
    assert message in result.err


def test_the_folds_are_downloaded_with_the_weights(cli, base, data, tmp_path, monkeypatch):
    recipe = json.dumps(runs.recipe("RealignModifier", "W8A16"))
    assert cli("quantize", base, "-r", recipe, "-d", data, "--push", "team/folded").status == 0
    expected, model = adapter_of(base, tmp_path / "adapter"), tf.AutoModelForCausalLM.from_pretrained("team/folded")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert distance(logits(peft.PeftModel.from_pretrained(model, tmp_path / "adapter")), expected) < 0.04
