"""When `from_pretrained` takes another maker's checkpoint, and where that checkpoint's config may be."""

import json

import pytest
import torch
from support import models
from support.other_formats import AWQ, GPTQ, MODELOPT, error, settings, weight_only, write_fp8, write_mxfp4
from support.packing import edited, packed_layers
from transformers import AutoModelForCausalLM
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

from hf_quant_plugin import FallbackWarning, HfQuantConfig, RecipeError, load
from hf_quant_plugin.loading import takeover

pytestmark = pytest.mark.slow

from_pretrained = AutoModelForCausalLM.from_pretrained


class StockLoader(Exception):
    pass


def stop(*args, **kwargs):
    raise StockLoader


def as_if_on_a_gpu(monkeypatch, quantizer):
    monkeypatch.setattr(quantizer, "validate_environment", lambda *args, **kwargs: None)
    monkeypatch.setattr(quantizer, "preprocess_model", stop)


def assert_left_unless_asked(folder):
    with pytest.raises(StockLoader):
        from_pretrained(folder)
    assert packed_layers(load(folder))
    assert packed_layers(weight_only(folder))


@pytest.mark.parametrize("method", ["gptq", "awq", "auto-round"])
def test_a_makers_package_keeps_its_loads(method, monkeypatch, tmp_path):
    change = settings(quant_method=method, packing_format="auto_round:auto_awq")
    folder = GPTQ if method == "gptq" else edited(AWQ, tmp_path / "model", config=change)
    monkeypatch.setattr("transformers.quantizers.AutoHfQuantizer.from_config", stop)
    monkeypatch.setattr(takeover, "find_spec", lambda name: name == "optimum" or None)
    assert packed_layers(from_pretrained(folder))
    monkeypatch.setattr(takeover, "find_spec", lambda name: True)
    assert_left_unless_asked(folder)
    monkeypatch.setenv("HF_QUANT_DISABLE", "1")
    with pytest.raises(StockLoader):
        load(folder)


def test_load_leaves_what_it_cannot_read_to_the_makers_package(monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.quantizers.AutoHfQuantizer.from_config", stop)
    monkeypatch.setattr(takeover, "find_spec", lambda name: True)
    with pytest.raises(StockLoader):
        load(edited(GPTQ, tmp_path / "model", config=settings(rotation="hadamard")))


def test_fp8_is_taken_where_it_would_be_expanded_or_misread(monkeypatch, tmp_path):
    def as_for_vllm(state):
        state |= {key.removesuffix("_inv"): state.pop(key) for key in list(state)}

    folder = write_fp8(tmp_path / "model", "llama", block=None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert packed_layers(from_pretrained(folder))
    as_if_on_a_gpu(monkeypatch, FineGrainedFP8HfQuantizer)
    assert_left_unless_asked(folder)
    assert packed_layers(from_pretrained(edited(folder, tmp_path / "vllm", as_for_vllm)))


def test_mxfp4_is_taken_unless_the_stock_kernels_can_be_had(monkeypatch, tmp_path):
    folder = write_mxfp4(tmp_path)
    as_if_on_a_gpu(monkeypatch, Mxfp4HfQuantizer)
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", stop)
    assert packed_layers(from_pretrained(folder))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *args, **kwargs: None)
    assert_left_unless_asked(folder)


def test_fp8_in_a_layout_of_its_own_goes_to_the_stock_loader(monkeypatch, tmp_path):
    def add(state):
        state["model.layers.0.mlp.w13_weight"] = state["model.layers.0.mlp.up_proj.weight"].clone()

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(FallbackWarning, match="w13_weight.*stock loader"):
        assert not packed_layers(from_pretrained(edited(write_fp8(tmp_path / "fp8", "llama"), tmp_path / "model", add)))


@pytest.mark.parametrize("opener", [from_pretrained, load])
def test_dense_weights_under_a_left_over_config_still_load(opener, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    dense = models.tiny()
    dense.save_pretrained(tmp_path / "dense")
    (tmp_path / "dense/hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert torch.equal(models.logits(opener(tmp_path / "dense")), models.logits(dense))
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    with pytest.warns(FallbackWarning, match="no tensor is stored that way"):
        model = opener(edited(tmp_path / "dense", tmp_path / "labelled", config=lambda config: config.update(fp8)))
    assert torch.equal(models.logits(model), models.logits(dense))


@pytest.mark.parametrize(
    ("source", "weights"), [(MODELOPT, "model"), (GPTQ, "model"), (GPTQ, "gptq_model-4bit-32g")], ids=str
)
def test_a_config_in_a_file_of_its_own(source, weights, tmp_path):
    folder = edited(source, tmp_path / "model", config=lambda config: config.pop("quantization_config"))
    (folder / "model.safetensors").rename(folder / f"{weights}.safetensors")
    assert error(weight_only(folder), source) == error(weight_only(source), source)
    for model in (from_pretrained(folder), load(folder)):
        assert error(model, source) == error(load(source), source)
    with pytest.raises(RecipeError, match="quantized already"):
        from_pretrained(folder, quantization_config=HfQuantConfig(recipe="W8A8"))


def test_modelopt_without_a_method_is_not_taken_for_compressed_tensors(tmp_path):
    folder = edited(MODELOPT, tmp_path / "model", config=lambda c: c["quantization_config"].pop("quant_method"))
    assert error(from_pretrained(folder), MODELOPT) == error(load(MODELOPT), MODELOPT)
