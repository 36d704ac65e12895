"""The rules of vLLM, on skeletons."""

import pytest
import torch
import transformers as tf

from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, Group
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.scheme import INT_BYTES, SCALED_PACKED_INT, QuantArgs, Scheme
from hf_quant_plugin.hub.serving import check_serving
from hf_quant_plugin.nn.experts import split_experts

INT4, INT8 = PRESETS["W4A16"], PRESETS["W8A16"]
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}


def skeleton(kind="Llama", **sizes):
    with torch.device("meta"):
        config = getattr(tf, f"{kind}Config")(**SIZES | sizes, num_hidden_layers=2)
        model = getattr(tf, f"{kind}ForCausalLM")(config)
    split_experts(model)
    return model


def check(*groups, ignore=("lm_head",), model=None, **more):
    groups = [group if isinstance(group, tuple) else ("Linear", group) for group in groups]
    config = CompressedConfig(tuple(Group((target,), scheme) for target, scheme in groups), tuple(ignore), **more)
    return check_serving(model or skeleton(), config)


@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A8", "W4A8", "W4AFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4A16"]
)
def test_the_common_presets_pass(preset):
    serving = check(PRESETS[preset])
    assert (serving.problems, serving.cautions, serving.tensor_parallel) == ([], [], [1, 2, 4, 8, 16])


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
        ([PRESETS["W3A8"]], {}, "no kernel"),
        ([INT4], {"kv_cache_scheme": QuantArgs()}, "must be FP8"),
        ([INT4], {"module_layout": True}, "only this plugin"),
    ],
)
def test_each_problem_is_named(groups, more, words):
    serving = check(*groups, **more)
    (problem,) = serving.problems
    assert words in problem
    assert (serving.tensor_parallel, "cannot load" in serving.lines()[0]) == ([], True)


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
