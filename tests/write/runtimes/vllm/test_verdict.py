"""The rules of vLLM, on skeletons. tests/vllm holds them against vLLM itself."""

import pytest
import torch
import transformers as tf
from support import models

from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import INT_BYTES, PACKED_INT, SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.make.oneshot.installing import packed_meta_model
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.nn.experts import is_fused_experts, split_experts
from hf_quant_plugin.write.runtimes.vllm.verdict import check_serving

INT4, INT8 = PRESETS["W4A16"], PRESETS["W8A16"]
STATIC_FP8 = PRESETS["FP8"].input_activations
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}


def skeleton(kind="Llama", **sizes):
    with torch.device("meta"):
        config = getattr(tf, f"{kind}Config")(**SIZES | sizes, num_hidden_layers=2)
        model = getattr(tf, f"{kind}ForCausalLM")(config)
    split_experts(model)
    return model


def meta(name, **changes):
    with torch.device("meta"):
        model = models.tiny(name, **changes)
    split_experts(model)
    return model


def verdict(model, recipe):
    """As the dry run gives it."""
    packed = packed_meta_model(model, resolve(load_recipe(recipe), model), {})
    return check_serving(model, packed.config.quantization_config.checkpoint)


def nearest(scheme, *ignore):
    return {"QuantizationModifier": {"scheme": scheme, "ignore": list(ignore)}}


def variant(preset, format="", inputs=None, **weights):
    scheme = PRESETS[preset]
    inputs = inputs or scheme.input_activations
    return Scheme(weights=scheme.weights.replace(**weights), input_activations=inputs, format=format)


def check(*groups, ignore=("lm_head",), model=None, **more):
    groups = [group if isinstance(group, tuple) else ("Linear", group) for group in groups]
    config = CompressedConfig(tuple(Group((target,), scheme) for target, scheme in groups), tuple(ignore), **more)
    return check_serving(model or skeleton(), config)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "W4A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP8"])
def test_the_common_presets_pass(preset):
    serving = verdict(skeleton(), preset)
    assert (serving.problems, serving.cautions, serving.tensor_parallel) == ([], [], [1, 2, 4, 8, 16])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v32", "kimi_linear"])
def test_every_kind_of_preset_passes_on_awkward_architectures(name):
    size = models.WIDE | {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "num_hidden_layers": 1}
    text = size | {"num_experts": 2, "layer_types": ["linear_attention"]}
    model = meta(name, size=size, **({"text_config": text} if name == "qwen3_5_moe" else {}))
    presets = ("W4A16_ASYM", "W4A8", "W3A8", "W4AFP8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP8")
    assert {preset: found for preset in presets if (found := verdict(model, preset).problems)} == {}


@pytest.mark.parametrize(
    ("sizes", "preset", "expected"),
    [
        ({"intermediate_size": 11008}, "W4A16", [1, 2]),  # 86 groups of 128
        ({"intermediate_size": 11008}, "W8A8", [1, 2, 4, 8, 16]),
        ({"intermediate_size": 128 * 12}, "FP8_BLOCK", [1, 2, 4]),
        ({"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}, "W8A8", [1, 2, 4]),
        ({"hidden_size": 3072, "num_attention_heads": 24, "num_key_value_heads": 6}, "W8A8", [1, 2]),
    ],
)
def test_tensor_parallel_sizes(sizes, preset, expected):
    assert check(PRESETS[preset], model=skeleton(**sizes)).tensor_parallel == expected


@pytest.mark.parametrize(
    ("groups", "more", "words"),
    [
        ([INT4], {"ignore": ["lm_head", "model.layers.1.self_attn.v_proj"]}, "1.self_attn.q_proj with k_proj, v_proj"),
        ([("re:.*up_proj", INT8), INT4], {}, "gate_proj with up_proj and 1 more"),
        ([INT4], {"ignore": []}, "than is stored for lm_head"),
        ([("re:.*proj", INT4), ("re:.*down_proj", INT8)], {}, "than is stored for model.layers.0.mlp.down_proj"),
        ([Scheme(weights=INT4.weights, format=SCALED_PACKED_INT)], {}, "at run time"),
        ([Scheme(weights=INT4.weights, format=INT_BYTES)], {}, "no kernel"),
        ([Scheme(weights=INT4.weights.replace(actorder="group"))], {}, "g_idx"),
        ([Scheme(weights=INT4.weights.replace(group_size=96))], {}, "does not divide"),
        ([Scheme(weights=QuantArgs(num_bits=4))], {}, "no kernel"),
        ([variant("W3A8", INT_BYTES)], {}, "format to pack-quantized"),
        ([variant("W4AFP8", INT_BYTES)], {}, "format to pack-quantized"),
        ([variant("W4AFP8", PACKED_INT, group_size=64)], {}, "groups of 128"),
        ([variant("W4AFP8", PACKED_INT, symmetric=False)], {}, "symmetric groups"),
        ([variant("FP8_BLOCK", inputs=STATIC_FP8)], {}, "no kernel"),
        ([variant("MXFP8", inputs=STATIC_FP8)], {}, "no kernel"),
        ([INT4], {"kv_cache_scheme": PRESETS["FP8_DYNAMIC"].input_activations}, "per tensor or per head"),
        ([INT4], {"kv_cache_scheme": QuantArgs()}, "must be FP8"),
        ([INT4], {"module_layout": True}, "only this plugin"),
    ],
)
def test_each_problem_is_named(groups, more, words):
    serving = check(*groups, **more)
    (problem,) = serving.problems
    assert words in problem
    assert (serving.tensor_parallel, "cannot load" in serving.lines()[0]) == ([], True)


def test_a_cache_may_have_a_scale_per_head():
    assert not check(INT4, kv_cache_scheme=STATIC_FP8.replace(strategy="attn_head")).problems


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(weights=PRESETS["FP8_DYNAMIC"].weights),
        variant("FP8_DYNAMIC", inputs=STATIC_FP8),
        variant("W8A8", inputs=QuantArgs()),
        variant("W8A8", strategy="tensor"),
        *(variant(preset, PACKED_INT) for preset in ("W3A8", "W4A8", "W4A4")),
    ],
    ids=str,
)
def test_experts_take_fewer_schemes_than_linears(scheme):
    assert not check(scheme).problems
    (problem,) = check(scheme, model=skeleton("Mixtral")).problems
    assert "experts.0.w1" in problem


@pytest.mark.parametrize(
    ("kind", "sizes", "scheme", "words"),
    [
        (
            "Llama",
            {"num_key_value_heads": 1},
            PRESETS["FP8_BLOCK"],
            "k_proj and 1 more), since fused layers need whole",
        ),
        ("Llama", {"num_key_value_heads": 1, "head_dim": 4}, PRESETS["W4A16_ASYM"], "zero points"),
        ("Mixtral", {"intermediate_size": 192}, PRESETS["FP8_BLOCK"], "whole blocks"),
        ("Mixtral", {"intermediate_size": 384}, variant("W4AFP8", PACKED_INT), "multiples of 256"),
    ],
)
def test_shapes_that_fail_on_one_gpu(kind, sizes, scheme, words):
    (problem,) = check(scheme, model=skeleton(kind, **sizes)).problems
    assert words in problem


@pytest.mark.parametrize(
    ("name", "scheme", "layer"),
    [
        ("qwen3_5_moe", "W8A8", "shared_expert_gate"),
        ("deepseek_v32", "W8A8", "indexer.wk and 3 more"),
        ("deepseek_v32", "FP8_DYNAMIC", "indexer.weights_proj and 1 more"),
        ("deepseek_v4", "W8A8", "compressor.wkv and 9 more"),
    ],
)
def test_layers_that_vllm_builds_dense_are_named(name, scheme, layer):
    changes = {"text_config": models.WIDE | {"num_experts": 2}} if name == "qwen3_5_moe" else {}
    (problem,) = verdict(meta(name, **changes), nearest(scheme, "lm_head")).problems
    assert layer in problem
    assert "only dense" in problem


def test_a_packed_head_needs_a_module_of_its_own_and_a_target_that_matches_it():
    assert not verdict(meta("gemma3_vision"), nearest("W8A8")).problems
    assert "only dense" in verdict(meta("gemma2"), nearest("W8A8")).problems[0]
    groups = PRESETS["W8A8"], ("lm_head", PRESETS["W8A8"])
    assert not check(*groups, ignore=[]).problems
    (problem,) = check(*groups, ignore=[], model=meta("qwen3_5_4b", depth=1)).problems
    assert "than is stored for language_model.lm_head" in problem


def test_the_experts_of_gpt_oss_must_be_out_of_every_targets_reach():
    for recipe in ("W8A8", nearest("W8A8", "lm_head", "re:.*experts")):
        (problem,) = verdict(meta("gpt_oss"), recipe).problems
        assert "gpt-oss" in problem
    assert not verdict(meta("gpt_oss"), nearest({"W8A8": ["re:.*attn.*proj"]})).problems


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "llama4"])
@pytest.mark.parametrize("ignore", [[], ["re:.*experts"], [r"re:.*experts\.1\."]])
def test_fused_experts_get_the_verdict_of_split_ones(name, ignore):
    fused, options = models.tiny(name), {"ignore": ["lm_head", *ignore]}
    for scheme in (variant("W4A16", group_size=32), variant("W8A8", inputs=QuantArgs())):
        assert check(scheme, model=fused, **options) == check(scheme, model=meta(name), **options)
    assert any(map(is_fused_experts, fused.modules()))


@pytest.mark.parametrize(
    ("kind", "sizes", "scheme", "words"),
    [
        ("Llama", {}, variant("W8A16", symmetric=False), "Marlin"),
        ("Llama", {}, variant("W4AFP8", PACKED_INT), "Hopper"),
        ("Llama", {"intermediate_size": 1024, "head_dim": 12}, variant("W4AFP8", PACKED_INT), "multiples of 128"),
        ("Mixtral", {}, variant("W4A8", INT_BYTES), "only on CPUs"),
    ],
)
def test_what_needs_a_certain_device_or_kernel_gets_a_caution(kind, sizes, scheme, words):
    serving = check(scheme, model=skeleton(kind, **sizes))
    assert not serving.problems
    assert words in serving.cautions[-1]


def test_every_blocks_own_head_counts_must_divide():
    model = skeleton()
    model.config.per_layer_config = {1: {"num_attention_heads": 12, "num_key_value_heads": 6}}
    assert check(INT4, model=model).tensor_parallel == [1, 2]


def test_cautions_do_not_block():
    serving = check(("re:.*down_proj", PRESETS["W3A16"]), INT4)
    assert not serving.problems
    assert ["overlap" in serving.cautions[0], "Marlin" in serving.cautions[1]] == [True, True]


def test_experts_go_by_their_stored_names_and_share_a_scheme():
    model = skeleton("Mixtral")
    assert not check(INT4, model=model, ignore=["lm_head", "re:.*block_sparse_moe"]).problems
    (problem,) = check(INT4, model=model, ignore=["lm_head", r"re:.*mlp\.experts"]).problems
    assert "than is stored for model.layers.0.block_sparse_moe.experts.0.w1" in problem
    (problem,) = check(INT4, model=model, ignore=["lm_head", r"re:.*experts\.3\."]).problems
    assert "(model.layers.0.block_sparse_moe.experts and 1 more)" in problem


@pytest.mark.parametrize("preset", ["MXFP6A16", "MXFP6A8"])
def test_mxfp6_experts_meet_the_rules_of_a_later_release(preset):
    serving = check(PRESETS[preset], model=skeleton("Mixtral"))
    assert serving.lines()[0].startswith("The config meets the rules of vLLM 0.36.")


def test_mxfp6_experts_take_no_inputs_but_mxfp8():
    scheme = variant("MXFP6A16", inputs=PRESETS["W8A8"].input_activations)
    assert "experts" in check(scheme, model=skeleton("Mixtral")).problems[0]


def test_a_table_is_tied_by_the_top_of_a_config_whose_text_part_has_no_flag():
    with torch.device("meta"):
        text, vision = {"num_hidden_layers": 1}, {"depth": 1}
        config = tf.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
        model = tf.Qwen3VLForConditionalGeneration(config)
    problems = check(("re:.*embed_tokens", INT4), model=model).problems
    assert "cannot tie a head" in " ".join(problems)
