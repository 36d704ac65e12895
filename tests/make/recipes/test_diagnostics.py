"""What a recipe seems to ask but does not do is said before any work."""

import pytest
import torch
import transformers as tf
from support import models

from hf_quant_plugin import RecipeError
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.recipes.resolve import resolve


def plan(model=None, **fields):
    return resolve(load_recipe({"QuantizationModifier": {"scheme": "W8A8", **fields}}), model or models.tiny())


@pytest.mark.parametrize(
    ("groups", "dense"),
    [
        ({"W8A8": ["Linear"], "UNQUANTIZED": ["re:.*down_proj", "lm_head"]}, {"down_proj", "lm_head"}),
        ({"unquantized": ["Linear"], "W8A8": ["re:.*_proj"]}, {"lm_head"}),
    ],
)
def test_an_unquantized_group_competes_for_layers(groups, dense):
    recipe = load_recipe({"QuantizationModifier": {"scheme": groups}})
    resolved = resolve(recipe, models.tiny())
    for again in (recipe, recipe.to_yaml(), resolved.recipe.to_yaml()):
        assert {name.rpartition(".")[2] for name in resolve(load_recipe(again), models.tiny()).dense} == dense


@pytest.mark.parametrize(
    "entry", ["lm_head, re:.*gate$", "lm_head,model.norm", "re:.*gate$, lm_head", "lm_head model.norm"]
)
def test_a_list_that_was_written_as_one_string_is_refused(entry):
    with pytest.raises(RecipeError, match=r"is one string.*ignore: \['"):
        plan(ignore=entry)


def test_ignore_entries_without_effect_are_reported():
    found = plan(ignore=["lm_head", "lm_heads", r"re:.*layers\.{9,10}", "model.layers.0", r"re:.*1\.mlp$"])
    assert "match nothing: 'lm_heads', 're:" in found.notes[-1]
    assert "ignore matches model.layers.0, model.layers.1.mlp, but not the layers inside" in found.fallbacks[0]
    plain = plan(ignore=["lm_head", r"re:model.layers.0\..*"])
    assert not plain.notes
    assert not plain.fallbacks


def test_large_weights_that_cannot_be_packed_are_reported_with_their_share():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "kv_channels": 16}
    with torch.device("meta"):
        model = tf.JetMoeForCausalLM(tf.JetMoeConfig(**sizes, num_key_value_heads=1, num_local_experts=4))
    stacked = sum(p.nbytes for p in model.parameters() if p.dim() == 3) / sum(p.nbytes for p in model.parameters())
    assert plan(model).fallbacks[-1].startswith(f"{stacked:.0%} of the model's bytes stay dense")
    assert not plan(model, ignore=["re:.*put_linear"]).fallbacks
