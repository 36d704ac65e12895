"""Reading recipes as people write them."""

import contextlib
import json

import pytest
import yaml
from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import QuantizationStrategy, QuantizationType
from hypothesis import given
from hypothesis import strategies as st

from hf_quant_plugin import RecipeError
from hf_quant_plugin.formats.presets import PRESETS
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.utils import safe_yaml

GPTQ = """\
quant_stage:
  quant_modifiers:
    SmoothQuantModifier:
      smoothing_strength: 0.7
      mappings:
      - !!python/tuple
        - ['re:.*q_proj', 're:.*k_proj']
        - re:.*input_layernorm
    GPTQModifier:
      targets: Linear
      ignore: lm_head  # café
      scheme: w8a8
      offload_hessians: false
"""
AWQ = {"AWQModifier": {"scheme": "W4A16_ASYM", "ignore": ["lm_head"], "duo_scaling": "both"}}
CONFIG = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": ["lm_head"],
}
OPTIONS = {
    "bits": 3,
    "use_sym": False,
    "group_size": 64,
    "use_mse_search": True,
    "folding": False,
    "use_double_quant": True,
}
QCONFIG = {f"('{name}.orig_layer', 'Linear')": {"teq": OPTIONS} for name in ("model.layers.0.mlp.up_proj", "lm_head")}


def test_a_recipe_says_what_it_says():
    smooth, gptq = load_recipe(GPTQ).modifiers
    assert (smooth.smoothing_strength, smooth.mappings[0].smooth_layer) == (0.7, "re:.*input_layernorm")
    (group,) = gptq.config_groups.values()
    assert (gptq.name, gptq.ignore, group.targets) == ("GPTQModifier", ["lm_head"], ["Linear"])
    assert str(group.scheme) == "int8 channel, inputs int8 token dynamic"


def test_old_awq_is_awq_and_then_rounding():
    awq, nearest = load_recipe(AWQ).modifiers
    assert (awq.duo_scaling, nearest.name, nearest.ignore) == ("both", "QuantizationModifier", ["lm_head"])


def test_a_qconfig_keeps_its_options():
    (teq,) = load_recipe(QCONFIG).modifiers
    (group,) = teq.config_groups.values()
    assert group.targets == ["model.layers.0.mlp.up_proj"]  # quant_lm_head is off
    assert (str(group.weights), group.weights.observer) == ("int3 group 64 asymmetric", "mse")
    assert (teq.folding, teq.double_quant_bits) == (False, 8)


@pytest.mark.parametrize(
    ("key", "value"), [("dtype", "nf4"), ("group_dim", 0), ("use_layer_wise", True), ("bits", 1), ("use_symm", True)]
)
def test_a_qconfig_option_that_cannot_be_honoured_is_named(key, value):
    with pytest.raises(RecipeError, match=key):
        load_recipe({"('a', 'Linear')": {"teq": {key: value}}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "source", [GPTQ, json.dumps(CONFIG, indent=1), json.dumps(QCONFIG, indent=1)], ids=["yaml", "config", "qconfig"]
)
def test_files_from_windows(source, encoding, tmp_path):
    (tmp_path / "recipe").write_bytes(source.replace("\n", "\r\n").encode(encoding))
    assert load_recipe(tmp_path / "recipe") == load_recipe(source)


@pytest.mark.parametrize(
    "source", [GPTQ, AWQ, CONFIG, QCONFIG, "W4A16", "nvfp4", {"TEQModifier": {"scheme": "W4A16"}}], ids=range(7)
)
def test_what_is_written_is_plain_and_reads_back(source):
    written = load_recipe(source).to_yaml()
    assert isinstance(yaml.safe_load(written), dict)
    assert load_recipe(written).to_yaml() == written


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("GPTQModifier: {scheme: W4A16, dampening_frak: 1}", "Did you mean 'dampening_frac'"),
        ("GPTQModifer: {scheme: W4A16}", "Did you mean 'GPTQModifier'"),
        ("GPTQModifier: {config_groups: {g: {weights: {num_bit: 4}}}}", "Did you mean 'num_bits'"),
        ("GPTQModifier: {config_groups: {g: {weights: {num_bits: null}}}}", "num_bits has no value"),
        ("W4A61", "Did you mean 'W4A16'"),
        ("GPTQModifier: {scheme: W4A16, targets: 're:(('}", "not a valid pattern"),
        ("GPTQModifier: {targets: Linear}", "no scheme"),
        ("GPTQModifier: {scheme: W4A16, scheme: W8A8}", "scheme"),
        ("SparseGPTModifier: {sparsity: 0.5}", "sparsity"),
        ("QuIPModifier: {}", "rotation"),
        (f"```yaml\n{GPTQ}```\n", "Markdown fence"),
        ("GPTQModifier:\n\tscheme: W4A16\n", "not tabs"),
        ("GPTQModifier:\n  ignore:\xa0lm_head\n  scheme: W4A16\n", "no-break space"),
        ('{\n  // ours\n  "config_groups": {}\n}', "line 2.*no comments"),
        ("", "empty"),
        ("# nothing: here\n", "empty"),
        ({}, "empty"),
        ("a: " + "[" * 5000 + "]" * 5000, "nest"),
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12)),
            "values",
        ),
        ("a: &a [*a]", "nest|values|itself"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(source, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(source)


def test_enums_that_python_dumped_are_plain_values():
    weights = {"type": QuantizationType.FLOAT, "strategy": QuantizationStrategy.GROUP, "scale_dtype": "torch.uint8"}
    group = {"weights": {**weights, "group_size": 32}, "format": CompressionFormat.mxfp8_quantized}
    dumped = yaml.dump({"QuantizationModifier": {"config_groups": {"g": group}}})
    assert dumped.count("!!python") >= 3
    assert load_recipe(dumped).modifiers[0].config_groups["g"].scheme == PRESETS["MXFP8A16"]
    by_name = "!!python/object/apply:builtins.getattr [!!python/name:compressed_tensors.{} '', {}]"
    assert safe_yaml.parse(by_name.format("QuantizationStrategy", "ATTN_HEAD")) == "attn_head"
    assert safe_yaml.parse(by_name.format("CompressionFormat", "pack_quantized")) == "pack-quantized"


@pytest.mark.parametrize(
    "same",
    [
        "IMatrixGatherer: {targets: [Linear], weight_observer: imatrix_mse}\nGPTQModifier: {scheme: W4A16}",
        "GPTQModifier: {scheme: W4A16, output_observer: mse}",
        "GPTQModifier: {scheme: W4A16, observer: {output: mse}}",
        "Final_stage_1: {quant_modifiers: {GPTQModifier: {scheme: W4A16}}}",
    ],
)
def test_what_has_no_effect_is_accepted(same):
    assert load_recipe(same) == load_recipe("GPTQModifier: {scheme: W4A16}")


def test_groups_without_a_scheme_are_unquantized():
    groups = {"W4A16": ["Linear"], "UNQUANTIZED": "a", "group_2": {"targets": ["b"], "weights": None}}
    assert load_recipe({"GPTQModifier": {"config_groups": groups}}).modifiers[0].unquantized == ["a", "b"]


def test_a_recipe_card_holds_its_recipe_as_front_matter(tmp_path):
    (tmp_path / "recipe.md").write_text(f"<!-- a: b -->\n---\n{GPTQ}---\n# Notes: 1\n\n---\nMore.", encoding="utf-8")
    assert load_recipe(tmp_path / "recipe.md") == load_recipe(GPTQ)


def observed(observer, options):
    weights = f"{{observer: {observer}, observer_kwargs: {{{options}}}}}"
    return f"QuantizationModifier: {{config_groups: {{g: {{weights: {weights}}}}}}}"


def test_observer_options_get_their_types():
    options = "maxshrink: 1e-1, patience: 0, strict: true, triton_error_buffer: 0.3, grid_type: null"
    weights = load_recipe(observed("mse", options)).modifiers[0].config_groups["g"].weights
    assert weights.observer_kwargs == {"maxshrink": 0.1, "patience": 0, "strict": True, "triton_error_buffer": 0.3}


@pytest.mark.parametrize(
    ("observer", "option"), [("mse", "grid: 0"), ("mse", "grid_type: log"), ("mse", "gird: 5"), ("minmax", "norm: 2")]
)
def test_a_wrong_observer_option_is_named(observer, option):
    with pytest.raises(RecipeError, match=f"observer_kwargs '?{option.split(':')[0]}"):
        load_recipe(observed(observer, option))


def test_no_tag_runs_anything(tmp_path):
    call = f"!!python/object/apply:os.mkdir [{tmp_path / 'made'}]"
    for value in (
        call,
        f"!!python/object/apply:compressed_tensors.Enum [{call}]",
        "!!python/object/apply:builtins.getattr [!!python/name:os.path '', sep]",
    ):
        with pytest.raises(RecipeError, match=r"tag|expected a scalar"):
            load_recipe(f"a: {value}")
    assert not (tmp_path / "made").exists()
    assert safe_yaml.parse("a: !!python/object/apply:torch.device [cpu]") == {"a": "cpu"}


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "recipe.yaml").open("wb") as file:
        file.truncate(safe_yaml.MAX_BYTES + 1)
    with pytest.raises(RecipeError, match="64 MiB"):
        load_recipe(tmp_path / "recipe.yaml")


def ignoring(entries):
    return {"QuantizationModifier": {"scheme": "W4A16", "ignore": entries}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: json.dumps(ignoring(["a"] * safe_yaml.MAX_VALUES)), "500,000 values"),
        (lambda: '{"a": [' + "[]," * 2 * safe_yaml.MAX_JSON_VALUES, "2,000,000 values"),
        (lambda: {"('a', 'Linear')": {"rtn": {"white_list": [0] * safe_yaml.MAX_VALUES}}}, "500,000 values"),
        (lambda: {f"('{n}', 'Linear')": None for n in range(100_001)}, "100,000 layers"),
        (lambda: [ignoring([])] * 1001, "1,000 modifiers"),
        (lambda: {"config_groups": {str(n): {} for n in range(20_001)}}, "20,000 config groups"),
        (lambda: ignoring([f"re:{n}" for n in range(100_001)]), "100,000 patterns"),
        (lambda: ignoring(["re:" + "a" * 10_000]), "10,000 characters"),
        (lambda: [ignoring([f"re:{n}" + "a" * 9000]) for n in range(30)], "250,000 characters"),
        (lambda: ignoring([f"re:({'ab' * 100}){{2000}}"]), "250,000 characters"),
        (lambda: ignoring(["re:" + "(" * 14 + "a" + ")+" * 14]), "250,000 characters"),
        (lambda: ignoring(["re:(?x)a{9 9#\n9 9 9}"]), "250,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_limit_is_named(make, message):
    with pytest.raises(RecipeError, match=message):
        load_recipe(make())


def _words(node):
    if isinstance(node, dict):
        return [word for key, value in node.items() for word in (key, *_words(value))]
    return [word for item in node for word in _words(item)] if isinstance(node, list) else [node]


_SAMPLES = [safe_yaml.parse(GPTQ), AWQ, CONFIG, QCONFIG, yaml.safe_load(load_recipe(GPTQ).to_yaml())]
_WORDS = st.sampled_from(
    [word for word in _words(_SAMPLES) if isinstance(word, str)]
    + ["observer", "actorder", "bits", "kv_cache_scheme", "UNQUANTIZED", "output", "attn_head", "fouroversix", "grid"]
)
_SCALARS = _WORDS | st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | st.text(max_size=5)
_VALUES = st.recursive(
    _SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS | st.integers(0, 1), inner, max_size=3),
    max_leaves=5,
)


def _mutated(node, draw):
    if not (isinstance(node, dict) and node) or draw(st.integers(0, 7)) == 0:
        return draw(_VALUES)
    key = draw(st.sampled_from(sorted(node))) if draw(st.integers(0, 3)) else draw(_WORDS)
    return {**node, key: _mutated(node.get(key), draw)}


@pytest.mark.slow
@pytest.mark.parametrize("sample", _SAMPLES, ids=range(len(_SAMPLES)))
@given(st.data())
def test_damaged_recipes_raise_nothing_but_recipe_errors(sample, data):
    with contextlib.suppress(RecipeError):
        assert load_recipe(load_recipe(_mutated(sample, data.draw)).to_yaml()).modifiers


@given(st.integers(0, len(GPTQ)), st.text(max_size=4))
def test_damaged_text_raises_nothing_but_recipe_errors(place, insert):
    with contextlib.suppress(RecipeError):
        assert load_recipe(GPTQ[:place] + insert + GPTQ[place + 1 :]).modifiers


def test_qad_without_clipping_stays_so_when_saved():
    recipe = load_recipe("QuantizationModifier: {scheme: W4A16}\nQADModifier: {max_grad_norm: null, lr: null}")
    for read in (recipe, load_recipe(recipe.to_yaml())):
        assert (read.modifiers[1].max_grad_norm, read.modifiers[1].lr) == (None, 2e-6)
