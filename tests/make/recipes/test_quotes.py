"""Recipes and options that passed through a word processor or a JSON file."""

import json

import pytest
import torch

from hf_quant_plugin import HfQuantConfig, HfQuantError
from hf_quant_plugin.make.recipes.load_recipe import load_recipe


@pytest.mark.parametrize("quotes", ["\u201c\u201d", "\u2018\u2019", "\u201e\u201c", "\u00ab\u00bb"])
@pytest.mark.parametrize("line", ["ignore: [{}lm_head{}]", "targets: {}Linear{}", "{}ignore{}: [lm_head]"])
def test_curly_quotes_in_a_recipe_are_named(quotes, line):
    with pytest.raises(HfQuantError, match="curly quotes"):
        load_recipe(f"QuantizationModifier:\n  scheme: W4A16\n  {line.format(*quotes)}\n")


def test_curly_quotes_in_an_option_are_named():
    with pytest.raises(HfQuantError, match="curly quotes"):
        HfQuantConfig(ignore="\u201cdown_proj\u201d")


def test_a_config_with_a_dtype_survives_json():
    config = HfQuantConfig(recipe="W4A16", dtype=torch.bfloat16)
    assert HfQuantConfig.from_dict(json.loads(config.to_json_string())).to_dict()["dtype"] == "bfloat16"
