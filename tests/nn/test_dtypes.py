"""Stored scales keep their dtype when a model is cast, and a float64 model works like any other."""

import copy
import pickle
import weakref

import pytest
import torch
from support import models
from support.packing import packed_layers

from hf_quant_plugin import load, quantize
from hf_quant_plugin.formats.scheme import QuantArgs
from hf_quant_plugin.nn.quantized_cache import quantize_kv_cache, remove_kv_quantization

SCALES = {"k_scale": 1e-9, "v_scale": 0.123456789}  # float16 holds neither


def attention_with_scales():
    attention = models.tiny(num_hidden_layers=1).model.layers[0].self_attn
    quantize_kv_cache(attention, QuantArgs(type="float"), {name: torch.tensor([v]) for name, v in SCALES.items()})
    return attention


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_cache_scales_are_moved_but_not_cast(duplicate):
    model = duplicate(torch.nn.Sequential(attention_with_scales()))
    attention = model.half().to(torch.bfloat16)[0]
    assert attention.q_proj.weight.dtype == torch.bfloat16
    for name, value in SCALES.items():
        torch.testing.assert_close(attention.state_dict()[name], torch.tensor([value]), rtol=0, atol=0)
    model.to("meta", torch.float16)
    assert attention.k_scale.is_meta
    assert attention.k_scale.dtype == torch.float32
    remove_kv_quantization(attention)
    assert not list(model.float().buffers())


def test_cache_quantization_does_not_keep_a_module_alive():
    reference = weakref.ref(attention_with_scales())
    assert reference() is None


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*slow torch reference")
@pytest.mark.parametrize(
    "recipe",
    [
        "W4A16",
        "W8A8",
        "NVFP4",
        {"AWQModifier": {"scheme": "W4A16_ASYM"}},
        {"TEQModifier": {"scheme": "W4A16", "steps": 2}},
        {"GPTQModifier": {"scheme": "FP8", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}},
    ],
    ids=range(6),
)
def test_a_float64_model_is_quantized_saved_and_loaded(recipe, tmp_path):
    model, batch = models.tiny(num_hidden_layers=1).double(), models.inputs("llama", seed=1)
    dense = models.logits(model, batch)
    quantize(model, recipe, dataset=models.tokens(), progress=False)
    assert 0 < models.distance(models.logits(model, batch), dense) < 0.3
    model.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert again(**batch).logits.dtype == torch.float64
    assert torch.equal(models.logits(again, batch), models.logits(model, batch))
    assert "reference" not in {layer.kernel_name for layer in packed_layers(again).values()}
