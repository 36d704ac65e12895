"""The algorithms on every scheme, and what stock transformers makes of the result."""

import itertools

import pytest
import torch
from support import models
from support.stock import stock_logits
from transformers import AutoModelForCausalLM

from hf_quant_plugin import HfQuantConfig, quantize
from hf_quant_plugin.formats.presets import PRESETS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")]

INT4 = {"num_bits": 4, "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}


def group(weights, inputs=None, targets="Linear"):
    return {"targets": targets, "weights": weights, "input_activations": inputs}


def one(*args):
    return {"config_groups": {"group_0": group(*args)}}


#: The settings, and the logits' error that their bits allow.
SCHEMES = {
    **{name: ({"scheme": name}, 0.03) for name in ("W8A16", "W8A8")},
    **{name: ({"scheme": name}, 0.1) for name in ("MXFP8", "MXFP8A16")},
    **{name: ({"scheme": name}, 0.1) for name in ("FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
    **{name: ({"scheme": name}, 0.3) for name in ("W4A16", "W4A16_ASYM", "W4A8", "W4AFP8", "NVFP4A16", "MXFP4A16")},
    **{name: ({"scheme": name}, 0.45) for name in ("W3A16", "W3A8", "NVFP4", "MXFP4", "MXFP4XFP8")},
    "W4A4": ({"scheme": "W4A4"}, 0.6),
    "channel": (one({"num_bits": 4, "strategy": "channel", "observer": "mse"}), 0.3),
    "imatrix": (one({**INT4, "observer": "imatrix_mse"}), 0.3),
    "g_idx": (one({**INT4, "actorder": "group"}), 0.3),
    "static": (one(INT8, {"num_bits": 8, "observer": "mse"}), 0.06),
    "static_asym": (one(INT8, {"num_bits": 8, "symmetric": False, "observer": "minmax"}), 0.06),
    "kv_cache": ({"scheme": "W8A16", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}, 0.05),
    "kv_per_head": ({"scheme": "W8A16", "kv_cache_scheme": {"type": "float", "strategy": "attn_head"}}, 0.05),
    "mixed": ({"scheme": {"W4A16": ["re:.*mlp.*proj"], "FP8_DYNAMIC": ["re:.*attn.*proj"]}}, 0.3),
}
METHODS = {"QuantizationModifier": {}, "GPTQModifier": {}, "RealignModifier": {}, "TEQModifier": {"steps": 2}}
#: Each scheme with the methods in turn. Only GPTQ orders the columns for g_idx.
PAIRS = list(dict.fromkeys([*zip(itertools.cycle(METHODS), SCHEMES), ("GPTQModifier", "g_idx")]))
IDS = models.tokens(1, 24, seed=1)


def small():
    return models.tiny(num_hidden_layers=1, hidden_size=128, head_dim=32)


def recipe(method, scheme):
    settings = {**SCHEMES[scheme][0], **METHODS[method], "ignore": ["lm_head"]}
    return {method: {**settings, "actorder": "group"} if (method, scheme) == ("GPTQModifier", "g_idx") else settings}


@pytest.mark.parametrize(("method", "scheme"), PAIRS)
def test_a_method_keeps_to_the_error_that_a_scheme_allows(method, scheme):
    """Scored on the calibration tokens, since on others a static scale clips by chance."""
    model, batch = small(), {"input_ids": models.tokens(8, 64)}
    dense = models.logits(model, batch)
    report = quantize(model, recipe(method, scheme), dataset=batch["input_ids"], progress=False)
    assert len(report.layers) == 7
    assert 0 < models.distance(models.logits(model, batch), dense) < SCHEMES[scheme][1]


def test_stock_transformers_reproduces_our_logits(tmp_path):
    # compressed-tensors has dropped g_idx.
    cases = [("llama", scheme) for scheme in SCHEMES if scheme != "g_idx"] + [("qwen3_moe", "W4A16"), ("phi3", "W8A8")]
    ours = []
    for number, (name, scheme) in enumerate(cases):
        model = small() if name == "llama" else models.tiny(name, num_hidden_layers=1)
        quantize(
            model, recipe("RealignModifier", scheme), dataset=models.tokens(2, 64), backend="reference", progress=False
        )
        model.save_pretrained(tmp_path / str(number))
        ours.append(models.logits(model, {"input_ids": IDS}))
        again = AutoModelForCausalLM.from_pretrained(
            tmp_path / str(number), quantization_config=HfQuantConfig(backend="reference")
        )
        assert torch.equal(models.logits(again, {"input_ids": IDS}), ours[-1]), scheme
    stock = stock_logits([tmp_path / str(number) for number in range(len(cases))], IDS)
    for (name, scheme), mine, theirs in zip(cases, ours, stock, strict=True):
        assert isinstance(theirs, torch.Tensor), (name, scheme, theirs)
        # Stock expands FP4 weights and experts to bfloat16, and FP4 inputs magnify that.
        allowed = {"NVFP4": 0.1, "MXFP4": 0.1}.get(scheme, 1e-2 if "FP4" in scheme or "moe" in name else 1e-3)
        assert models.distance(theirs, mine) < allowed, (name, scheme)


def test_stock_transformers_reads_what_is_written_for_vllm(tmp_path):
    """A packed head with its pattern, and experts in a group of their own."""
    cases = {"llama": {"QuantizationModifier": {"scheme": "W4A8"}}, "mixtral": "W3A8"}
    ours = []
    for name, method in cases.items():
        model = models.tiny(name, num_hidden_layers=1)
        quantize(model, method, dataset=models.tokens(), backend="reference", progress=False)
        model.save_pretrained(tmp_path / name)
        ours.append(models.logits(model, {"input_ids": IDS}))
    for mine, theirs in zip(ours, stock_logits([tmp_path / name for name in cases], IDS), strict=True):
        assert isinstance(theirs, torch.Tensor), theirs
        assert models.distance(theirs, mine) < 1e-2


@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "NVFP4"])
def test_presets_beat_gptq_on_unseen_tokens(preset):
    """The inputs have outlier channels, as a trained model's do. Without any, W8A8 leaves little to gain."""
    errors, batch = [], {"input_ids": models.tokens(8, 64, seed=1)}
    for method in (preset, {"GPTQModifier": {"scheme": preset, "ignore": "lm_head"}}):
        model = models.tiny(hidden_size=128, head_dim=32)
        for block in model.model.layers:
            block.input_layernorm.weight.data[::16] = block.post_attention_layernorm.weight.data[::16] = 8
            for layer in (block.self_attn.q_proj, block.self_attn.k_proj, block.mlp.gate_proj):
                layer.weight.data /= 4  # or the outliers would saturate the softmax and the gate
        dense = models.logits(model, batch)
        quantize(model, method, dataset=models.tokens(32, 64), progress=False)
        errors.append(models.distance(models.logits(model, batch), dense))
    assert errors[0] < 0.95 * errors[1]


def test_fused_projections_share_their_global_scale():
    model = models.tiny("qwen3_moe")
    quantize(model, "NVFP4", dataset=models.tokens(), progress=False)
    attention, expert = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts[1]
    for name in ("weight_global_scale", "input_global_scale"):
        q, k, v, o = (getattr(getattr(attention, f"{letter}_proj"), name) for letter in "qkvo")
        assert q == k == v != o
        assert getattr(expert.gate_proj, name) == getattr(expert.up_proj, name) != getattr(expert.down_proj, name)


def test_static_scales_cover_the_observed_ranges():
    model, ids, seen = small(), models.tokens(), []
    attention = model.model.layers[0].self_attn
    with attention.v_proj.register_forward_hook(lambda _, args, output: seen.extend([args[0], output])):
        models.logits(model, {"input_ids": ids})
    cache = PRESETS["FP8"].input_activations.model_dump()
    quantize(model, {"QuantizationModifier": {"scheme": "FP8", "kv_cache_scheme": cache}}, dataset=ids, progress=False)
    assert attention.v_proj.input_scale.item() == pytest.approx(seen[0].abs().max().item() / 448)
    assert attention.v_scale.item() == pytest.approx(seen[1].abs().max().item() / 448, rel=0.05)
