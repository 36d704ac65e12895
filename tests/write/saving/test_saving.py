"""What `quantize` does to a model and to others beside it, and what `save_pretrained` then writes."""

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from support import models
from support.models import IDS
from support.packing import packed_layers
from support.runs import NEAREST, edit_json, recipe, run, smoothed

from hf_quant_plugin import CheckpointError, HfQuantConfig, HfQuantError, UnsupportedError, load, quantize
from hf_quant_plugin.cli import main


@pytest.mark.parametrize("part", ["model", "one layer"])
def test_a_model_with_a_quantized_part_reloads(tmp_path, part):
    model = models.tiny("llama", models.NARROW, tie_word_embeddings=True)
    if part == "model":
        quantize(model.model, recipe(ignore=[]), progress=False)
    else:
        quantize(donor := models.tiny("llama", models.NARROW), NEAREST, progress=False)
        model.model.layers[1].mlp.up_proj = donor.model.layers[1].mlp.up_proj
    model.save_pretrained(tmp_path)
    reloaded = load(tmp_path)
    assert packed_layers(reloaded).keys() == packed_layers(model).keys()
    torch.testing.assert_close(models.logits(reloaded), models.logits(model))


def test_a_model_that_shares_the_config_object_stays_dense(tmp_path):
    model = models.tiny("llama", models.NARROW, tie_word_embeddings=True)
    other, before = type(model)(model.config), model.config.to_dict()
    quantize(model, recipe(ignore=[]), progress=False)
    assert other.config.to_dict() == before
    assert not model.config.tie_word_embeddings
    assert model.model.layers[0].self_attn.config is model.config


@pytest.mark.parametrize(
    "step", ["make.oneshot.installing.adopt", "loading.adopt.build_config", "nn.linear.select_kernel"]
)
def test_a_failure_while_installing_leaves_the_model_as_it_was(monkeypatch, step):
    model, chosen = (
        models.tiny("llama", models.NARROW),
        smoothed(recipe(kv_cache_scheme={"num_bits": 8, "type": "float"})),
    )
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(f"hf_quant_plugin.{step}", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quantize(model, chosen, dataset=list(IDS), progress=False)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not packed_layers(model)
    assert not hasattr(model, "hf_quantizer")


def test_a_module_without_a_config_is_refused_before_any_work():
    with pytest.raises(UnsupportedError, match="transformers model"):
        quantize(torch.nn.Sequential(torch.nn.Linear(32, 32)), recipe(ignore=[]))


def test_parameters_that_ignore_the_meta_device_come_from_the_source(tmp_path):
    tf.DiffLlamaForCausalLM(
        tf.DiffLlamaConfig(
            vocab_size=96, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
    ).save_pretrained(tmp_path / "dense")
    run(tmp_path / "dense", tmp_path / "out", NEAREST)
    source, saved = (load_file(tmp_path / name / "model.safetensors") for name in ("dense", "out"))
    names = [name for name in source if "lambda_" in name]
    assert names
    assert all(torch.equal(source[name], saved[name]) for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_a_model_with_no_parameter_left_is_saved_and_generates(tmp_path, streamed):
    """OLMo's norms have no weights, so packing the embedding and the head leaves it no Parameter."""
    config = tf.OlmoConfig(
        eos_token_id=None,
        pad_token_id=None,
        vocab_size=96,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = tf.OlmoForCausalLM(config).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "dense")
    quantize(model, "W8A16", method="rtn", embedding_bits=8, progress=False)
    if streamed:
        run(tmp_path / "dense", tmp_path / "out", "W8A16", method="rtn", embedding_bits=8)
    else:
        model.save_pretrained(tmp_path / "out")
    reloaded = load(tmp_path / "out")
    assert not list(reloaded.parameters())
    assert (reloaded.dtype, reloaded.device.type) == (torch.bfloat16, "cpu")
    assert torch.equal(reloaded.generate(IDS, max_new_tokens=3), model.generate(IDS, max_new_tokens=3))
    assert reloaded.float().dtype == torch.float32


def test_variants_lie_side_by_side(tmp_path):
    quantize(model := models.tiny("llama", models.NARROW), NEAREST, progress=False)
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, variant="small", max_shard_size="20KB")
    assert (tmp_path / "model.safetensors").exists()
    loaded = load(tmp_path, variant="small")
    assert torch.equal(models.logits(loaded), models.logits(model))


def test_the_backend_counts_beside_a_quantization_config(int4_folder):
    passed = HfQuantConfig(quantize_activations=False)
    layers = packed_layers(load(int4_folder, backend="reference", quantization_config=passed)).values()
    assert {(layer.backend, layer.quantize_activations) for layer in layers} == {("reference", False)}
    assert passed.backend == "auto"
    with pytest.raises(HfQuantError, match="contradicts"):
        load(int4_folder, backend="reference", quantization_config=tf.CompressedTensorsConfig())


def test_the_config_survives_a_round_trip():
    config = HfQuantConfig(recipe="W8A8", dataset=list(IDS), num_samples=2, seed=3, memory_budget="10MB")
    again = HfQuantConfig.from_dict(config.to_dict())
    assert vars(again) == vars(config)
    assert '"recipe": "W8A8"' in repr(again)
    with pytest.raises(HfQuantError, match="is not a size"):
        HfQuantConfig(memory_budget="plenty")


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts", "vocab_size"])
def test_an_absurd_config_is_refused_before_it_is_built(int4_folder, tmp_path, key):
    load(int4_folder).save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **{key: 10**9})
    for opener in (load, tf.AutoModelForCausalLM.from_pretrained, lambda folder: run(folder, folder.with_name("out"))):
        with pytest.raises(CheckpointError, match=f"{key} = 1,000,000,000"):
            opener(tmp_path)


def test_a_folder_with_a_recipe_but_no_weights_is_a_damaged_checkpoint(tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text("QuantizationModifier: {scheme: W4A16}")
    assert main(["inspect", str(tmp_path)]) == 1
    assert "has no weights" in capsys.readouterr().err


def test_a_recipe_that_lies_beside_dense_weights_does_not_make_them_quantized(tmp_path):
    models.tiny("llama", models.NARROW).save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/qconfig.json").write_text("{}")
    assert run(tmp_path / "dense", tmp_path / "out", NEAREST).layers
