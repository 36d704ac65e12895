import contextlib
import json

import pytest
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_plugin import HfQuantError, UnsupportedError
from hf_quant_plugin.checkpoint.readers.registry import find_declared
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig, StockFeatureError
from hf_quant_plugin.formats.presets import PRESETS

#: The fields that compressed-tensors 0.11 accepts. It refuses any other.
OLD_FIELDS = {
    "num_bits",
    "type",
    "symmetric",
    "group_size",
    "strategy",
    "block_structure",
    "dynamic",
    "actorder",
    "observer",
    "observer_kwargs",
}
GRID = OLD_FIELDS - {"observer", "observer_kwargs", "actorder"}


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_written_as_compressed_tensors_defines_them(preset):
    config = CompressedConfig.from_dict({"config_groups": {preset.lower(): ["Linear"]}})
    written = config.to_dict()
    assert CompressedConfig.from_dict(written).groups == config.groups
    ours, theirs = (
        QuantizationConfig.model_validate(written).config_groups["group_0"],
        preset_name_to_scheme(preset, ["Linear"]),
    )
    fields = {"weights": GRID, "input_activations": GRID}
    assert ours.model_dump(include=fields) == theirs.model_dump(include=fields)
    if preset == "NVFP4":
        assert ours.input_activations.scale_dtype == theirs.input_activations.scale_dtype
    elif not preset.startswith("MX"):
        assert all(written["config_groups"]["group_0"].get(part, {}).keys() <= OLD_FIELDS for part in fields)


def test_precedence_of_targets():
    groups = {"W8A16": ["Linear", "twice"], "W4A16": ["re:b.*", "twice"], "W2A16": ["re:.*x"], "W3A16": ["box"]}
    config = CompressedConfig.from_dict({"config_groups": groups, "ignore": ["bad"]})
    found = {
        name: config.scheme_for([name], ["Linear"]) for name in ("a", "b", "bx", "box", "twice", "bad", "bad.child")
    }
    bits = {name: scheme and scheme.weights.num_bits for name, scheme in found.items()}
    assert bits == {"a": 8, "b": 4, "bx": 2, "box": 3, "twice": 4, "bad": None, "bad.child": 4}


@pytest.mark.parametrize("dense", [{"UNQUANTIZED": ["re:b.*"]}, {"group_1": {"targets": ["re:b.*"], "weights": None}}])
def test_a_group_without_a_scheme_competes_for_layers(dense):
    config = CompressedConfig.from_dict({"config_groups": {"W8A16": ["Linear", "box"], **dense}})
    for read in (config, CompressedConfig.from_dict(config.to_dict())):
        assert [name for name in ("a", "b", "box") if read.scheme_for([name], ["Linear"])] == ["a", "box"]


@pytest.mark.parametrize("part", ["weights", "input_activations"])
@pytest.mark.parametrize(
    ("args", "name"), [({"num_bits": 1}, "1-bit"), ({"type": "float", "symmetric": False}, "asymmetric FP8")]
)
def test_grids_that_only_compressed_tensors_has_are_left_to_it(part, args, name):
    raw = {"config_groups": {"g": {"targets": ["Linear"], "weights": {}, part: args}}}
    QuantizationConfig.model_validate(raw)
    with pytest.raises(StockFeatureError, match=name):
        CompressedConfig.from_dict(raw)


def test_published_configs(shared):
    for path in sorted((shared / "configs").glob("*.json")):
        content = json.loads(path.read_text())
        holders = (
            [{"quantization_config": content}]
            if "quant_method" in content
            else [content, content.get("text_config", {})]
        )
        if "sparse" in path.name:
            with pytest.raises(UnsupportedError, match="sparsity_config"):
                find_declared(holders[0]).settings()
        else:
            config = find_declared(holders[0]).settings()
            assert config.scheme_for(["model.layers.1.mlp.experts.0.up_proj"], ["Linear"]) is not None, path.name


_WORDS = st.sampled_from(
    [
        *("int", "float", "group", "block", "token", "attn_head", "local", "re:(", "Linear", "pack-quantized", "4x4"),
        *("torch.uint8", "UNQUANTIZED", "MXFP8", "targets", "weights", "strategy"),
    ]
)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 17) | st.floats() | _WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_WORDS, inner, max_size=2),
    max_leaves=4,
)
_TOP = (
    "format",
    "ignore",
    "config_groups",
    "kv_cache_scheme",
    "sparsity_config",
    "transform_config",
    "quantization_status",
)


@given(_JSON)
def test_any_value_in_any_field_is_read_or_refused(value):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4}}
    groups = [{**group, key: value} for key in ("targets", "weights", "input_activations", "format")]
    groups += [{**group, "weights": {key: value}} for key in (*OLD_FIELDS, "scale_dtype")]
    configs = [{"config_groups": {"g": entry}} for entry in [*groups, value]]
    for raw in [*configs, *({"config_groups": {"g": group}, key: value} for key in _TOP), value]:
        with contextlib.suppress(HfQuantError):
            config = CompressedConfig.from_dict(raw)
            assert CompressedConfig.from_dict(config.to_dict()).to_dict() == config.to_dict()
