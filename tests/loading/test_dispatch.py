"""Which loads the plugin takes, in every form of config, and which it leaves to transformers."""

import json
import subprocess
import sys

import pytest
import torch
from support import models
from support.models import IDS, distance
from support.packing import FIXTURES, edited, int_scheme, pack, packed_layers, quantize_weight
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from hf_quant_plugin import FallbackWarning, HfQuantConfig, HfQuantError, RecipeError, UnsupportedError, load
from hf_quant_plugin.formats.presets import PRESETS


def top(**changes):
    return lambda config: config["quantization_config"].update(changes)


def _overlapping(config):
    groups = config["quantization_config"]["config_groups"]
    groups["group_0"]["targets"] = ["re:.*_proj$", "model.layers.0.mlp.up_proj"]
    groups["wide"] = {"targets": ["Linear", "re:model.*up_proj"], "weights": {"num_bits": 8}}


FORMS = {
    "key of 2024": lambda config: config.update(compression_config=config.pop("quantization_config")),
    "frozen": top(quantization_status="frozen"),
    "no status": lambda config: config["quantization_config"].pop("quantization_status"),
    "sparseml": top(quant_method="sparseml"),
    "extra keys": top(provider="someone", version="9.9", sparsity_config={}, moe_sparsity_config=None),
    "auto-round": top(provider="auto-round", ignore=[]),
    "dense sparsity": top(sparsity_config={"format": "dense", "sparsity_structure": "2:4"}),
    "folded rotations": top(transform_config={"config_groups": {"r": {"apply": [{"location": "weight_input"}]}}}),
    "bare string": top(ignore="re:.*head"),
    "overlapping targets": _overlapping,
    "no dtype": lambda config: config.pop("dtype"),
    "no architecture": lambda config: config.pop("architectures"),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_config(form, int4_folder, tmp_path):
    model = load(edited(int4_folder, tmp_path / "model", config=FORMS[form]))
    assert len(packed_layers(model)) == 14
    assert torch.equal(models.logits(model), models.logits(load(int4_folder)))
    model.save_pretrained(tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    assert "compression_config" not in saved
    assert len(saved["quantization_config"]["config_groups"]) == 1


def test_config_nested_in_text_config_leaves_the_other_towers_dense(tmp_path):
    model = pack(models.tiny("llava", models.NARROW), ignore=("re:(?!model.language)",))
    model.save_pretrained(tmp_path / "top")

    def nest(config):
        config["text_config"]["quantization_config"] = {**config.pop("quantization_config"), "ignore": ["lm_head"]}

    again = load(edited(tmp_path / "top", tmp_path / "nested", config=nest), backend="reference")
    assert len(packed_layers(again)) == 14
    assert torch.equal(models.logits(again), models.logits(model))


def test_floats_beside_their_scales_are_packed(tmp_path):
    model = pack(models.tiny("llama", models.NARROW), PRESETS["FP8"])
    model.save_pretrained(tmp_path / "packed")
    floats = {key: value for key, value in models.tiny("llama", models.NARROW).state_dict().items() if "proj" in key}
    frozen = edited(
        tmp_path / "packed", tmp_path / "frozen", lambda s: s.update(floats), top(quantization_status="frozen")
    )
    assert torch.equal(models.logits(load(frozen, backend="reference")), models.logits(model))


def test_quantized_embedding_stays_packed(int4_folder, tmp_path):
    def quantize_embedding(state):
        tensors = quantize_weight(state.pop("model.embed_tokens.weight"), int_scheme(8))
        state.update({f"model.embed_tokens.{leaf}": tensor for leaf, tensor in tensors.items()})

    def target_it(config):
        group = {"targets": ["Embedding"], "weights": {"num_bits": 8, "group_size": 16}}
        config["quantization_config"]["config_groups"]["group_1"] = group

    model = load(edited(int4_folder, tmp_path / "model", quantize_embedding, target_it))
    assert "model.embed_tokens.weight_packed" in model.state_dict()
    assert 0 < distance(models.logits(model), models.logits(load(int4_folder))) < 0.02
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(models.logits(load(tmp_path / "saved")), models.logits(model))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (top(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (top(transform_config={"config_groups": {"r": {"apply": [{"location": "input"}]}}}), "rotations"),
        (top(config_groups={"LUTB": ["Linear"]}), "LUTB"),
        (top(config_groups={"g": {"targets": ["Linear"], "weights": {}, "format": "marlin-24"}}), "marlin-24"),
        (top(quant_method="hqq"), "hqq"),
    ],
)
def test_unsupported_features_are_named(change, name, int4_folder, tmp_path):
    with pytest.raises(UnsupportedError, match=name):
        load(edited(int4_folder, tmp_path / "model", config=change), quantization_config=HfQuantConfig())


@pytest.mark.slow
def test_features_of_the_stock_loader_go_to_it(int4_folder, tmp_path, monkeypatch):
    def round_outputs(config):
        outputs = {"strategy": "token", "dynamic": True}
        config["quantization_config"]["config_groups"]["group_0"]["output_activations"] = outputs

    folder = edited(int4_folder, tmp_path / "model", config=round_outputs)
    with pytest.warns(FallbackWarning, match="output_activations"):
        assert AutoModelForCausalLM.from_pretrained(folder).quantization_method == "compressed-tensors"
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.raises(UnsupportedError, match="Install compressed-tensors"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.slow
def test_stock_config_and_the_switch_reach_the_stock_loader(int4_folder, monkeypatch):
    expected = models.logits(load(int4_folder, backend="reference"))
    stock = AutoModelForCausalLM.from_pretrained(
        int4_folder, quantization_config=CompressedTensorsConfig(dequantize=True)
    )
    assert not packed_layers(stock)
    assert distance(models.logits(stock), expected) < 1e-6
    monkeypatch.setenv("HF_QUANT_DISABLE", "1")
    assert not packed_layers(AutoModelForCausalLM.from_pretrained(int4_folder))
    assert packed_layers(AutoModelForCausalLM.from_pretrained(int4_folder, quantization_config=HfQuantConfig()))
    with pytest.raises(OSError, match=r"model\.safetensors"):
        AutoModelForCausalLM.from_pretrained(FIXTURES / "teq_asym_g128_lm_head")


def test_dense_checkpoints(tmp_path):
    models.tiny("llama", models.NARROW).save_pretrained(tmp_path)
    assert torch.equal(
        models.logits(load(tmp_path, backend="reference")), models.logits(models.tiny("llama", models.NARROW))
    )
    with pytest.raises(HfQuantError, match="recipe="):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=HfQuantConfig())
    with pytest.raises(HfQuantError, match="backend 'fast'"):
        HfQuantConfig(backend="fast")


def test_recipe_quantizes_while_loading(tmp_path):
    models.tiny("llama", models.NARROW).save_pretrained(tmp_path / "dense")
    rows = [IDS[0] + 7, IDS[1] + 7]
    options = HfQuantConfig(recipe="W8A8", dataset=rows, backend="reference", quantize_activations=False)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=options)
    assert [(m.backend, m.quantize_activations) for m in packed_layers(model).values()] == [("reference", False)] * 14
    assert 0 < distance(models.logits(model), models.logits(models.tiny("llama", models.NARROW))) < 0.02
    assert options.checkpoint is None
    assert model.config.quantization_config.run_options() == {}
    model.save_pretrained(tmp_path / "packed")
    again = load(tmp_path / "packed", quantization_config=HfQuantConfig("reference", quantize_activations=False))
    assert torch.equal(models.logits(again), models.logits(model))


@pytest.mark.parametrize("name", ["nvfp4", "teq_asym_g128_lm_head", "teq_sym_folded_hf"])
def test_recipe_on_a_quantized_checkpoint(name):
    with pytest.raises(RecipeError, match="quantized already"):
        AutoModelForCausalLM.from_pretrained(FIXTURES / name, quantization_config=HfQuantConfig(recipe="W8A8"))


def test_importing_the_package_does_not_import_torch():
    script = "import sys, hf_quant_plugin; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
