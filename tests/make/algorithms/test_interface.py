"""A new algorithm is one class and one row in the table."""

import pytest
import torch
from support import models

from hf_quant_plugin import RecipeError, load, quantize
from hf_quant_plugin.make.algorithms.modifier import Modifier, Needs, Quantizer, Smoothing
from hf_quant_plugin.make.algorithms.observers import round_to_nearest
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.recipes.recipe import MODIFIERS


class DropQuietest(Quantizer):
    """Zero the columns with the weakest inputs. The name has a word for which unknown modifiers are refused."""

    name = "ToyPruningModifier"
    columns: int = 1

    @property
    def needs(self):
        return Needs(statistics={"channels"})

    def quantize(self, layers):
        quietest = layers.statistics.magnitude.argsort()[: self.columns]
        return [
            round_to_nearest(w.index_fill(1, quietest, 0), rule)
            for w, rule in zip(layers.weights, layers.rules, strict=True)
        ]


class Negate(Quantizer):
    name = "NegateModifier"

    def quantize(self, layers):
        return [round_to_nearest(-weight, rule) for weight, rule in zip(layers.weights, layers.rules, strict=True)]


class UnitPower(Modifier):
    name = "UnitPowerModifier"

    @property
    def needs(self):
        return Needs(smoothing=Smoothing(layers="listed"))

    def smooth_scale(self, layers):
        return (layers.statistics.power / layers.statistics.count).sqrt()


def first_inputs(model, ids):
    return model.model.layers[0].input_layernorm(model.model.embed_tokens(ids)).flatten(0, 1).detach()


def test_a_quantizer_runs_from_a_recipe_and_is_saved(monkeypatch, tmp_path):
    recipe = "ToyPruningModifier: {scheme: W8A16, ignore: [lm_head], columns: 3}"
    with pytest.raises(RecipeError, match="sparsity"):
        load_recipe(recipe)
    monkeypatch.setitem(MODIFIERS, DropQuietest.name, DropQuietest)
    model, ids = models.tiny(), models.tokens()
    quietest = first_inputs(model, ids).abs().sum(0).argsort()[:3]
    report = quantize(model, recipe, dataset=ids, progress=False)
    assert {layer.method for layer in report.layers} == {DropQuietest.name}
    model.save_pretrained(tmp_path)
    weight = load(tmp_path).model.layers[0].self_attn.k_proj.dequantize()
    assert (~weight.any(0)).nonzero().flatten().tolist() == sorted(quietest.tolist())
    assert load_recipe(tmp_path / "recipe.yaml").modifiers[0].columns == 3
    with pytest.raises(RecipeError, match="Did you mean 'columns'"):
        load_recipe(recipe.replace("columns", "colums"))


def test_a_quantizer_without_needs_reads_no_data(monkeypatch):
    monkeypatch.setitem(MODIFIERS, Negate.name, Negate)
    model = models.tiny()
    dense = model.lm_head.weight.detach().clone()
    report = quantize(model, "NegateModifier: {scheme: W8A16}", progress=False)
    assert (report.data, report.fallbacks) == (None, [])
    assert models.distance(model.lm_head.dequantize(), -dense) < 0.02


def test_a_smoothing_algorithm_is_folded_exactly(monkeypatch):
    monkeypatch.setitem(MODIFIERS, UnitPower.name, UnitPower)
    model, batch = models.tiny(), models.inputs("llama")
    dense = models.logits(model, batch)
    assert quantize(model, "UnitPowerModifier: {}", dataset=[batch], progress=False).folds == 8
    torch.testing.assert_close(first_inputs(model, batch["input_ids"]).square().mean(0), torch.ones(64))
    assert models.distance(models.logits(model, batch), dense) < 1e-5
