"""Folds are found from the data flow, and never change the float model."""

import copy

import pytest
import torch
from support import models

from hf_quant_plugin import FallbackWarning, RecipeError, quantize

SMOOTH = {"SmoothQuantModifier": {"smoothing_strength": 0.8}}
AWQ = {"AWQModifier": {"n_grid": 3}}
#: Per model, counted by hand from its source: folds after norms, and all folds.
FOLDS = {
    **dict.fromkeys(["llama", "qwen3", "gemma3", "phi3", "opt"], (4, 8)),
    **dict.fromkeys(["qwen3_moe", "mixtral"], (4, 14)),
    "gpt2": (4, 6),  # nothing passes through GELU
    "bert": (2, 2),  # its norms feed the residual stream, which leaves value to output
    "t5": (10, 20),
    "whisper": (10, 16),
    "vit": (4, 6),
    "llava": (8, 14),
}


def with_outliers(model):
    """Without large channels, AWQ rightly leaves a random model alone."""
    noise = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 and name.endswith("weight"):
                parameter.mul_(torch.randn(len(parameter), generator=noise).mul(0.7).exp())
    return model


QUICK = ("llama", "gpt2")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in models.ARCHITECTURES]
)
def test_folds_are_found_and_exact(name):
    original, unseen = with_outliers(models.tiny(name)), models.inputs(name, seed=1)
    expected = models.logits(original, unseen)
    for recipe, count in zip((SMOOTH, AWQ), FOLDS[name], strict=True):
        model = copy.deepcopy(original)
        report = quantize(model, recipe, dataset=[models.inputs(name)], progress=False)
        assert (report.folds, report.fallbacks) == (count, [])
        assert models.distance(models.logits(model, unseen), expected) < 1e-5
        before, after = original.state_dict(), model.state_dict()
        assert before.keys() == after.keys()
        assert any(not torch.allclose(before[key], after[key], rtol=0.05) for key in before)


def test_smoothquant_scale_is_the_formula():
    model, ids, seen = models.tiny(), models.tokens(), []
    layer = model.model.layers[1]
    with layer.post_attention_layernorm.register_forward_hook(lambda *call: seen.append(call[2].flatten(0, 1))):
        models.logits(model, {"input_ids": ids})
    weights = torch.cat([layer.mlp.gate_proj.weight, layer.mlp.up_proj.weight])
    scale = (seen[0].amax(0) - seen[0].amin(0)) ** 0.8 / (2 * weights.abs().amax(0)) ** 0.2
    expected = layer.post_attention_layernorm.weight / scale
    quantize(model, SMOOTH, dataset=ids, progress=False)
    torch.testing.assert_close(layer.post_attention_layernorm.weight, expected)


@pytest.mark.slow
def test_a_router_that_no_mapping_lists_keeps_its_choices():
    model, ids = models.tiny("glm4_5_air", depth=3), models.tokens(2)
    router, choices = model.model.layers[2].mlp.gate, []
    weight = router.weight.clone()
    model.model.layers[2].mlp.shared_experts.register_forward_pre_hook(
        lambda _, args: choices.append(args[0].flatten(0, 1) @ router.weight.T) and None
    )
    models.logits(model, ids)
    mappings = [[["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"]]
    quantize(model, {"SmoothQuantModifier": {"mappings": mappings}}, dataset=ids, progress=False)
    models.logits(model, ids)
    assert not torch.allclose(router.weight, weight, rtol=0.1)
    assert models.distance(choices[-1], choices[0]) < 1e-5


@pytest.mark.slow
def test_an_offset_norm_in_bfloat16_gives_its_balance_layers_the_scale_it_really_has():
    model = models.tiny("gemma3").bfloat16()
    layer = model.model.layers[0]

    def product():
        return (1 + layer.input_layernorm.weight.float()) * layer.self_attn.q_proj.weight.float()

    before = product()
    quantize(model, {"SmoothQuantModifier": {"smoothing_strength": 0.05}}, dataset=models.tokens(), progress=False)
    assert (1 + layer.input_layernorm.weight.float()).max() < 0.3
    torch.testing.assert_close(product(), before, rtol=2**-8, atol=0)


def test_a_clamp_between_two_layers_rules_their_fold_out():
    model = models.tiny()
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, __, output: output.clamp(-7, 7))
    assert quantize(model, AWQ, dataset=models.tokens(), progress=False).folds == 6


def test_a_block_that_only_looks_like_the_others_is_left_alone():
    model, batch = with_outliers(models.tiny()), models.inputs("llama")
    model.model.layers[1].input_layernorm.register_forward_hook(lambda _, __, output: output + 0.5)
    before = models.logits(model, batch)
    with pytest.warns(FallbackWarning, match="would change: model.layers.1.input_layernorm"):
        assert quantize(model, SMOOTH, dataset=[batch], progress=False).folds == 3
    assert models.distance(models.logits(model, batch), before) < 1e-5


@pytest.mark.slow
def test_inexact_mappings_are_reported_or_refused():
    through_gelu, exact = [["re:.*mlp.c_proj"], "re:.*c_fc"], [["re:.*c_fc"], "re:.*ln_2"]
    with pytest.raises(RecipeError, match="no mapping can be folded"):
        quantize(models.tiny("gpt2"), {"SmoothQuantModifier": {"mappings": [through_gelu]}}, dataset=models.tokens())
    with pytest.warns(FallbackWarning, match="no exact fold.*c_fc"):
        recipe = {"SmoothQuantModifier": {"mappings": [through_gelu, exact]}}
        assert quantize(models.tiny("gpt2"), recipe, dataset=models.tokens(), progress=False).folds == 2


def test_ignore_drops_a_mapping_only_if_it_covers_all_of_it():
    mappings = [[["re:.*[qkv]_proj"], "re:.*input_layernorm"]]
    for ignore, folds in ((["re:.*norm"], 2), (["re:model.layers.0"], 1)):
        recipe = {"SmoothQuantModifier": {"mappings": mappings, "ignore": ignore}}
        assert quantize(models.tiny(), recipe, dataset=models.tokens(), progress=False).folds == folds


@pytest.mark.slow
def test_the_last_norm_folds_into_a_quantized_tied_head_and_not_into_the_embedding():
    model, batch = with_outliers(models.tiny(tie_word_embeddings=True)), models.inputs("llama")
    table, norm, before = model.lm_head.weight.clone(), model.model.norm.weight.clone(), models.logits(model, batch)
    quantize(model, {**SMOOTH, "QuantizationModifier": {"scheme": "W8A16"}}, dataset=[batch], progress=False)
    assert torch.equal(model.model.embed_tokens.weight, table)
    assert not torch.allclose(model.model.norm.weight, norm, rtol=0.1)
    assert models.distance(models.logits(model, batch), before) < 0.03
