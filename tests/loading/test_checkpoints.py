"""Checkpoints that llm-compressor and Neural Compressor wrote, against the logits that they computed."""

import json
from itertools import cycle

import pytest
import torch
from safetensors.torch import load_file
from support import models
from support.models import distance
from support.packing import FIXTURES, edited, packed_layers
from transformers import AutoModelForCausalLM

from hf_quant_plugin import HfQuantConfig

NAMES = """
fp8_block fp8_dynamic fp8_static inc_rtn inc_rtn_hf kv_cache_fp8 mixed mxfp4a16 nvfp4 nvfp4a16 qwen2_w4a16_fp16
qwen3_moe_w4a16 teq_asym_g128_hf teq_asym_g128_lm_head teq_double_quant teq_sym_folded teq_sym_folded_hf w3a16
w3a16_legacy_packing w4a16_actorder_group w4a16_actorder_weight w4a16_channel w4a16_g128_asym w4a16_g32_sym
w4a16_lm_head w4a16_sharded w4a8 w8a16 w8a8_dynamic w8a8_static w8a8_static_asym
"""
#: One checkpoint of each family, for the edit loop.
QUICK = ("kv_cache_fp8", "nvfp4", "qwen3_moe_w4a16", "teq_asym_g128_lm_head", "w4a16_actorder_group")
PACKED = {"mixed": 13, "qwen3_moe_w4a16": 32, "teq_asym_g128_lm_head": 15, "w4a16_lm_head": 15}
# The producers round expanded weights to 16 bits, and FP4 activations magnify that.
TOLERANCE = {"nvfp4": 8e-2, "nvfp4a16": 3e-3, "qwen3_moe_w4a16": 3e-3}


@pytest.fixture
def folder(request):
    own = FIXTURES / request.param
    return own if own.is_dir() else request.getfixturevalue("shared") / "checkpoints" / request.param


@pytest.mark.parametrize(
    "folder",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES.split()],
    indirect=True,
)
def test_logits_are_the_producers_and_saving_changes_nothing(folder, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=HfQuantConfig(backend="reference")
    )
    assert len(packed_layers(model)) == PACKED.get(folder.name, 14)
    logits = models.logits(model, expected["input_ids"])
    assert distance(logits, expected["logits"]) < TOLERANCE.get(folder.name, 5e-4)

    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    again = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=HfQuantConfig(backend="reference"))
    assert torch.equal(models.logits(again, expected["input_ids"]), logits)
    if not folder.name.startswith(("inc", "teq")):
        original = {key: value for file in folder.glob("model*.safetensors") for key, value in load_file(file).items()}
        assert saved.keys() == original.keys()
        assert all(torch.equal(saved[key].double(), original[key].double()) for key in saved)
    written = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert written["quant_method"] == "compressed-tensors"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "dtype"), list(zip(NAMES.split(), cycle([torch.bfloat16, torch.float16]))), indirect=["folder"], ids=str
)
def test_half_precision_on_the_default_kernels(folder, dtype):
    expected = load_file(folder / "expected.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    assert model.dtype == dtype
    assert len(packed_layers(model)) == PACKED.get(folder.name, 14)
    # Any noise moves some rounded activations to the next step.
    noise = distance(expected["logits_unquantized"], expected["logits"]) if "logits_weight_only" in expected else 0
    assert distance(models.logits(model, expected["input_ids"]), expected["logits"]) < 0.01 + noise


@pytest.mark.parametrize("name", ["nvfp4", "kv_cache_fp8"])
def test_activations_can_stay_unrounded(name):
    expected = load_file(FIXTURES / name / "expected.safetensors")
    options = HfQuantConfig(quantize_activations=False)
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=torch.float32, quantization_config=options)
    assert distance(models.logits(model, expected["input_ids"]), expected["logits_weight_only"]) < 3e-3
    assert "not rounded" in repr(model)


def test_nvfp4_activations_exactly_once_weights_are_rounded_as_the_producers(monkeypatch):
    from hf_quant_plugin.formats.storage import QuantizedWeight

    exact = QuantizedWeight.dequantize
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda self: exact(self).bfloat16().float())
    expected, options = load_file(FIXTURES / "nvfp4/expected.safetensors"), HfQuantConfig(backend="reference")
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "nvfp4", dtype=torch.float32, quantization_config=options)
    assert distance(models.logits(model, expected["input_ids"]), expected["logits"]) < 1e-4


@pytest.mark.parametrize("name", ["kv_cache_fp8", "qwen3_moe_w4a16"])
def test_cached_generation_equals_uncached(name):
    options = HfQuantConfig(backend="reference")
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / name, dtype=torch.float32, quantization_config=options)
    prompt = torch.tensor([[5, 6, 7]])
    cached, uncached = (model.generate(prompt, max_new_tokens=4, do_sample=False, use_cache=on) for on in (True, False))
    assert torch.equal(cached, uncached)


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_scaled_dense_head_is_not_tied_again(device, tmp_path):
    def dense_head(state):
        for key in [key for key in state if key.startswith("lm_head.linear.")]:
            del state[key]
        state["lm_head.linear.weight"] = state["model.embed_tokens.weight"]

    folder = edited(FIXTURES / "teq_asym_g128_lm_head", tmp_path / "model", dense_head)
    layers = json.loads((folder / "qconfig.json").read_text())
    (folder / "qconfig.json").write_text(json.dumps({k: v for k, v in layers.items() if "lm_head" not in k}), "utf-16")
    state, places = torch.load(folder / "quantized_weight.pt"), {"model": "cpu", "lm_head": device}
    model = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    model.tie_weights()
    expected = (models.logits(model.model) * state["lm_head.input_scale"]) @ state["model.embed_tokens.weight"].T
    assert distance(models.logits(model), expected) < 1e-5
