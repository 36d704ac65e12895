"""MiMo-V2-Flash's attention multiplies its values by a `v_scale`, which is also the stored name of a cache's scale."""

import pytest
import torch
from support import architectures, models
from support.packing import edited

import hf_quant_plugin as hq

CACHE = {"num_bits": 8, "type": "float"}


@pytest.fixture
def model():
    return architectures.build("mimo_v2_flash")


def test_quantizing_the_cache_is_refused_before_the_model_runs(model):
    calls = []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    recipe = {"QuantizationModifier": {"kv_cache_scheme": CACHE}}
    with pytest.raises(hq.UnsupportedError, match=r"v_scale of its own.*Drop kv_cache_scheme"):
        hq.quantize(model, recipe, dataset=models.token_rows(), progress=False)
    assert not calls


def test_a_checkpoint_with_a_quantized_cache_is_refused(model, tmp_path):
    def add_scales(state):
        for index in range(model.config.num_hidden_layers):
            state |= {f"model.layers.{index}.self_attn.{which}_scale": torch.ones(1) for which in "kv"}

    def add_scheme(config):
        config["quantization_config"] = {"quant_method": "compressed-tensors", "kv_cache_scheme": CACHE}

    model.save_pretrained(tmp_path / "dense")
    with pytest.raises(hq.UnsupportedError, match="v_scale of its own"):
        hq.load(edited(tmp_path / "dense", tmp_path / "model", add_scales, add_scheme))
