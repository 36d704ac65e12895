"""The config that is written for a packed model."""

import json

import torch
from compressed_tensors.quantization import QuantizationConfig
from support import models
from support.packing import int_scheme, pack

from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.formats.compressed_tensors import LINEARS_GUARD, CompressedConfig
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.formats.storage import tensor_specs
from hf_quant_plugin.nn.linear import PackedLinear


def written(model):
    return model.config.quantization_config.to_dict()


def targets(model):
    return [group["targets"] for group in written(model)["config_groups"].values()]


def test_fewest_keys():
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 16, "dynamic": False}
    assert written(pack(models.tiny("llama", models.NARROW), ignore=("re:.*head", "absent"))) == {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "format": "pack-quantized"}},
        "ignore": ["lm_head"],
    }


def test_overlapping_targets_become_disjoint():
    def scheme(name):
        return PRESETS["W8A8"] if "down" in name else int_scheme()

    model = pack(
        models.tiny("llama", models.NARROW, num_hidden_layers=1),
        scheme,
        ("lm_head", "re:.*attn"),
        [("Linear",), ("re:.*down_proj",)],
    )
    assert targets(model) == [["re:.*down_proj"], ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj"]]
    assert written(model)["format"] == "mixed-precision"


def test_targets_that_miss_the_stored_names_or_catch_a_norm_are_replaced():
    assert targets(pack(models.tiny("mixtral", models.NARROW), targets=("re:.*_proj",))) == [["Linear"]]
    assert targets(pack(models.tiny("llama", models.NARROW), targets=("re:model.layers.*",))) == [["Linear"]]
    assert targets(pack(models.tiny("llama", models.NARROW), targets=("re:.*_proj",))) == [["re:.*_proj"]]


def test_a_packed_head_gets_a_pattern_that_matches_it_under_any_prefix():
    model = pack(models.tiny("llama", models.NARROW), ignore=())
    assert targets(model) == [["Linear", "re:.*lm_head$"]]
    config = model.config.quantization_config.checkpoint
    assert build_config(model, [(group.targets, group.scheme) for group in config.groups]) == config

    def scheme(name):
        return int_scheme(8 if name == "lm_head" else 4)

    model = pack(models.tiny("llama", models.NARROW), scheme, (), [("re:.*_proj",), ("lm_head",)])
    assert targets(model) == [[LINEARS_GUARD], ["re:.*_proj"], ["lm_head", "re:.*lm_head$"]]


def test_a_dense_clip_tower_is_also_ignored_under_the_names_that_vllm_gives_it():
    ignore = written(pack(models.tiny("llava"), ignore=("lm_head", "re:.*vision_tower")))["ignore"]
    assert {f"vision_tower.{nest}encoder.layers.1.mlp.fc1" for nest in ("", "vision_model.")} <= set(ignore)


def test_routers_and_dense_experts_are_ignored_under_their_stored_names():
    ignore = written(pack(models.tiny("mixtral", models.NARROW), ignore=("lm_head", r"re:.*\.0\.mlp\.experts")))[
        "ignore"
    ]
    experts = {f"model.layers.0.block_sparse_moe.experts.{index}.w{part}" for index in range(4) for part in "123"}
    assert set(ignore) == {"lm_head", *experts, *(f"model.layers.{index}.block_sparse_moe.gate" for index in "01")}


def test_a_published_config_is_reproduced_from_a_meta_skeleton(shared):
    raw = json.loads((shared / "recipes/reference/w4a16_g32_quantization_config.json").read_text())
    recipe = CompressedConfig.from_dict(raw)
    with torch.device("meta"):
        model = models.tiny("qwen3_5_4b")
        for name, module in list(model.named_modules()):
            if isinstance(module, torch.nn.Linear) and (scheme := recipe.scheme_for([name], ["Linear"])):
                specs = tensor_specs(scheme, *module.weight.shape, torch.float32)
                tensors = {leaf: torch.empty(shape, dtype=dtype) for leaf, (shape, dtype) in specs.items()}
                model.set_submodule(name, PackedLinear.replacing(module, scheme, tensors))
    config = build_config(model, [(group.targets, group.scheme) for group in recipe.groups], ignore=recipe.ignore)
    ours, theirs = (
        QuantizationConfig.model_validate({**c, "ignore": sorted(c["ignore"])}) for c in (config.to_dict(), raw)
    )
    assert ours == theirs
