"""Resolving a recipe against a model, which needs no weights."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models

from hf_quant_plugin import HfQuantError, RecipeError
from hf_quant_plugin.formats.targets import Matcher
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.modeling.fused import fused_sets
from hf_quant_plugin.nn.experts import split_experts


def plan_for(recipe, model=None, group_size=None, **changes):
    with torch.device("meta"):
        model = model or models.tiny(**changes)
    split_experts(model)
    return resolve(load_recipe(recipe), model, group_size)


def nearest(**settings):
    return {"QuantizationModifier": {"scheme": "W8A8", **settings}}


@pytest.mark.parametrize(("hidden", "inner", "size"), [(128, 256, 128), (192, 256, 64), (128, 96, 32)])
def test_a_preset_takes_the_largest_group_that_fits(hidden, inner, size):
    plan = plan_for("W4A16", hidden_size=hidden, intermediate_size=inner, head_dim=32)
    assert {layer.scheme.weights.group_size for layer in plan.weights} == {size}
    assert f"Group size {size}" in plan.describe()
    assert plan.dense == ["lm_head"]


def test_a_preset_leaves_dense_what_no_group_fits():
    plan = plan_for("W4A16", intermediate_size=100)
    assert "layers.0.mlp.down_proj" in plan.fallbacks[0]
    assert plan_for(plan.recipe.to_yaml(), intermediate_size=100).layers.keys() == plan.layers.keys()


def test_an_explicit_group_that_does_not_fit_is_refused():
    with pytest.raises(RecipeError, match=r"q_proj \(192 inputs\).*fit: 64, 32, 16, -1"):
        plan_for("W4A16", group_size=128, hidden_size=192)
    ragged = {
        "config_groups": {"g": {"weights": {"num_bits": 4, "group_size": 48}}},
        "bypass_divisibility_checks": True,
    }
    assert len(plan_for({"GPTQModifier": ragged}).layers) == 15
    assert plan_for("W4A16", group_size=-1).weights[0].scheme.weights.strategy == "channel"
    with pytest.raises(RecipeError, match="no integer groups"):
        plan_for("NVFP4", group_size=32)


@pytest.mark.slow
def test_presets_spare_heads_routers_and_towers():
    plan = plan_for("W4A16", models.tiny("diffusion_gemma"))
    assert not [name for name in plan.layers if re.search("router|vision|lm_head|self_conditioning", name)]
    assert {len(layer.names) for layer in plan.weights} == {2}  # encoder and decoder


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


def test_w4afp8_keeps_its_groups_of_128():
    plan = plan_for("W4AFP8", hidden_size=256, intermediate_size=192, head_dim=64)
    assert {layer.scheme.weights.group_size for layer in plan.weights} == {128}
    assert leaves(plan.dense) == {"down_proj", "lm_head"}
    with pytest.raises(RecipeError, match="Group sizes that fit: 64"):
        plan_for("W4AFP8", intermediate_size=64)
    with pytest.raises(RecipeError, match="leaves every layer dense"):
        plan_for("W4AFP8")


@pytest.mark.parametrize(
    ("name", "scheme", "expected"),
    [
        *(("llama", scheme, "pack-quantized") for scheme in ("W4AFP8", "W3A8", "W4A8", "W4A4")),
        ("llama", "W8A8", "int-quantized"),
        ("mixtral", "W4A8", "int-quantized"),
        ("mixtral", "W4AFP8", "pack-quantized"),
        ("llama", {"weights": {"num_bits": 4, "group_size": 64}, "format": "int-quantized"}, "int-quantized"),
    ],
)
def test_the_format_is_the_one_that_vllm_reads_unless_the_recipe_names_one(name, scheme, expected):
    if isinstance(scheme, dict):
        scheme = scheme | {"input_activations": {"strategy": "token", "dynamic": True}}
    plan = plan_for(nearest(scheme=scheme), name=name, hidden_size=128, head_dim=32)
    assert {layer.scheme.format for layer in plan.weights} == {expected}


@pytest.mark.parametrize(
    ("preset", "changes", "dense"),
    [
        ("FP8_BLOCK", {"num_key_value_heads": 1}, {"q_proj", "k_proj", "v_proj"}),
        ("W4A16", {"name": "mixtral", "intermediate_size": 100}, {"gate_proj", "up_proj", "down_proj"}),
    ],
)
def test_a_preset_leaves_a_fused_set_dense_as_a_whole(preset, changes, dense):
    changes = changes | {"hidden_size": 128, "head_dim": 64}
    plan = plan_for(preset, **changes)
    assert leaves(plan.dense) == {"lm_head", *dense}
    assert leaves(plan.layers).isdisjoint(dense)
    assert "fuse" in plan.fallbacks[-1]
    assert plan_for(plan.recipe.to_yaml(), **changes).layers.keys() == plan.layers.keys()


@pytest.mark.parametrize("preset", ["W3A8", "W4A4", "W4AFP8"])
def test_a_preset_keeps_experts_packed_where_vllm_cannot_round_their_inputs(preset):
    changes = {"name": "mixtral", "hidden_size": 128, "head_dim": 32}
    plan = plan_for(preset, **changes)
    schemes = {name: layer.scheme for name, layer in plan.layers.items()}
    assert plan.dense == ["lm_head"]
    assert "experts' inputs" in plan.fallbacks[0]
    assert all((scheme.input_activations is None) == (".experts." in name) for name, scheme in schemes.items())
    assert {name: layer.scheme for name, layer in plan_for(plan.recipe.to_yaml(), **changes).layers.items()} == schemes


def test_presets_spare_what_vllm_builds_dense():
    assert leaves(plan_for("W8A8", name="deepseek_v32").dense) == {"wk", "weights_proj", "lm_head"}
    plan = plan_for("W8A8", name="deepseek_v4")
    assert leaves(plan.dense) == {"kv_proj", "gate_proj", "weights_proj", "lm_head"}
    assert "model.layers.0.self_attn.kv_proj" in plan.layers


@pytest.mark.parametrize(
    ("name", "layer", "fused"),
    [
        ("deepseek_v4", "kv_proj", {"q_a_proj", "kv_proj"}),
        ("kimi_linear", "forget_gate.f_a_proj", {"q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj"}),
    ],
)
def test_fused_sets_are_found_under_the_names_in_memory(name, layer, fused):
    layers = plan_for("NVFP4A16", name=name).layers
    assert leaves(member.name for member in layers[f"model.layers.0.self_attn.{layer}"].fused) == fused


@pytest.mark.parametrize(
    ("fused", "apart"),
    [
        ("wq_a wkv", "wq_b"),
        ("q_proj k_proj v_proj g_proj f_a_proj b_proj", "f_b_proj"),
        ("q_a_proj kv_a_proj_with_mqa g_proj", "q_b_proj"),
        ("q_proj k_proj v_proj", "g_proj b_proj"),
    ],
)
def test_fused_sets_are_found_under_the_names_on_disk_in_row_order(fused, apart):
    names = sorted(f"attn.{leaf}" for leaf in f"{fused} {apart}".split())
    assert fused_sets(names) == [[f"attn.{leaf}" for leaf in fused.split()]]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (nearest(targets="q_proj"), r"write 're:\.\*q_proj\$'"),
        (nearest(targets="linear"), "Did you mean 'Linear'"),
        (nearest(targets=["Linear", "re:layers.*"]), "anchored"),
        (nearest(targets="LlamaRMSNorm"), "cannot be quantized"),
        (nearest(ignore="re:.*"), "quantizes nothing"),
        (
            [nearest(), {"GPTQModifier": {"scheme": "W4A16", "targets": "re:.*mlp.*"}}],
            "both QuantizationModifier and GPTQ",
        ),
        ({"SmoothQuantModifier": {"mappings": [[["re:.*fc1"], "re:.*norm"]]}}, "'re:.\\*fc1' matches no layer"),
        ({"SmoothQuantModifier": {"mappings": [[["lm_head"], "re:.*input_layernorm"]]}}, "never shares a block"),
    ],
)
def test_mistakes_show_before_any_work(recipe, message):
    with pytest.raises(RecipeError, match=message):
        plan_for(recipe)


def test_precedence_is_name_then_pattern_then_class():
    scheme = {"W8A8": ["Linear"], "W4A16": ["re:.*mlp"], "FP8": ["model.layers.0.mlp.up_proj"]}
    layers = plan_for(nearest(scheme=scheme, ignore=["lm_head", "model.layers.0", "absent"])).layers
    bits = [
        str(layers[f"model.layers.0.{name}"].scheme)[:4]
        for name in ("mlp.up_proj", "mlp.down_proj", "self_attn.q_proj")
    ]
    assert (bits, len(layers)) == (["fp8 ", "int4", "int8"], 14)


def test_experts_answer_to_their_names_on_disk():
    plan = plan_for(nearest(targets=r"re:.*block_sparse_moe\.experts\.\d+\.w2"), name="mixtral")
    assert sorted(plan.layers)[0] == "model.layers.0.mlp.experts.0.down_proj"
    assert len(plan.layers) == 8


@pytest.mark.slow
def test_many_names_against_many_entries():
    names = [f"model.layers.{layer}.experts.{expert}.up" for layer in range(100) for expert in range(500)]
    patterns = {name: f"re:.*{re.escape(name)}$" for name in names[::25]}
    matcher = Matcher([*names[1::2], *patterns.values()])
    expected = [name if index % 2 else patterns.get(name) for index, name in enumerate(names)]
    assert [matcher.best([name]) for name in names] == expected


@given(
    st.lists(st.sampled_from(["a", "1", "12", r"\.", ".", ".*", "$", "|", r"\.1\.", r"\.12\.", "?"]), max_size=7).map(
        "".join
    )
)
def test_patterns_match_as_in_python(pattern):
    try:
        compiled = re.compile(pattern)
    except re.error:
        return
    for name in ("a.1.a", "a.12.1.a", "1.1.12.", "a", ".1."):
        assert (Matcher([f"re:{pattern}"]).best([name]) is not None) == bool(compiled.match(name))


@pytest.mark.slow
def test_a_pattern_that_backtracks_is_refused():
    with pytest.raises(HfQuantError, match="too long"):
        Matcher([r"re:(a|aa)+$"]).best(["a" * 80 + ".up"])
