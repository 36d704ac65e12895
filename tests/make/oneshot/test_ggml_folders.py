"""Checkpoint folders on llama.cpp's grids: every method writes them, they load again, and other readers raise."""

import pytest
import torch
from support import models
from support.runs import prepare, rewrite
from support.stock import StockError, stock_logits

import hf_quant_plugin as hq
from hf_quant_plugin.errors import CheckpointError, RecipeError
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.write.runtimes.vllm.verdict import check_serving

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")]

DATA = list(models.tokens(4, 32))


def on(grid, modifier="QuantizationModifier", **more):
    return {modifier: {"scheme": grid, "targets": ["Linear"], "ignore": ["lm_head"], **more}}


#: Each recipe, with the error of the logits that its grid allows.
RECIPES = {
    "nearest": (on("Q4_1"), 0.3),
    "observer": (on("Q3_K", observer="imatrix_mse"), 0.45),
    "gptq": (on("Q5_K", "GPTQModifier"), 0.15),
    "realign": (on("Q2_K", "RealignModifier"), 0.6),
    "awq": ({"AWQModifier": {"n_grid": 3}, **on("Q6_K")}, 0.08),
    "teq": (on("Q4_K", "TEQModifier", steps=2), 0.3),
    "autoround": (on("IQ4_XS", "AutoRoundModifier", iters=4), 0.3),
    "qad": ({**on("Q4_K"), "QADModifier": {"lr": 1e-3}}, 0.3),
}


@pytest.mark.parametrize("name", RECIPES)
def test_every_method_writes_rows_that_are_no_multiple_of_256(name, tmp_path):
    recipe, limit = RECIPES[name]
    model = models.tiny(num_hidden_layers=1, intermediate_size=288)
    dense = models.logits(model)
    hq.quantize(model, recipe, dataset=DATA, progress=False)
    assert 0 < models.distance(models.logits(model), dense) < limit
    model.save_pretrained(tmp_path)
    assert torch.equal(models.logits(hq.load(tmp_path)), models.logits(model))


@pytest.mark.parametrize("grid", ["Q3_K", "IQ4_NL"])
def test_autoround_lowers_the_error_although_scales_are_negative(grid):
    errors = []
    for iters in (0, 20):
        model = models.tiny(num_hidden_layers=1, initializer_range=0.08)
        dense = models.logits(model, torch.stack(DATA))
        hq.quantize(model, on(grid, "AutoRoundModifier", iters=iters), dataset=DATA, progress=False)
        errors.append(models.distance(models.logits(model, torch.stack(DATA)), dense))
    assert errors[1] < 0.8 * errors[0]


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A folder whose experts, table and tied head are on llama.cpp's grids, and its model."""
    model, folder = (
        models.tiny("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True),
        tmp_path_factory.mktemp("m"),
    )
    groups = {"Q4_K": ["re:.*_proj"], "Q6_K": ["re:.*embed_tokens", "lm_head"]}
    hq.quantize(model, {"QuantizationModifier": {"scheme": groups}}, progress=False)
    model.save_pretrained(folder)
    return folder, model


def test_experts_and_a_tied_table_load_packed(mixture):
    folder, model = mixture
    loaded = hq.load(folder)
    assert isinstance(loaded.get_input_embeddings(), PackedModule)
    assert loaded.lm_head.weight_block_scale is loaded.get_input_embeddings().weight_block_scale
    assert torch.equal(models.logits(loaded), models.logits(model))
    assert models.distance(models.logits(loaded.dequantize()), models.logits(model)) < 1e-3


@pytest.mark.parametrize("dequantize", [False, True])
def test_stock_transformers_raises(mixture, dequantize):
    assert isinstance(stock_logits([mixture[0]], models.IDS, dequantize=dequantize)[0], StockError)


def test_vllm_is_said_not_to_load_it(mixture):
    model = mixture[1]
    assert "llama.cpp's grids" in " ".join(check_serving(model, model.config.quantization_config.checkpoint).problems)


def test_a_saved_config_serves_as_a_recipe(mixture):
    model = models.tiny("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True)
    hq.quantize(model, mixture[0] / "config.json", progress=False)
    assert torch.equal(models.logits(model), models.logits(mixture[1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t * torch.nan, "holds NaN"),
        (lambda t: t.float(), "needs float16"),
        (lambda t: t[1:], "needs float16"),
    ],
)
def test_damaged_block_scales_are_refused_by_name(mixture, tmp_path, damage, message):
    mixture[1].save_pretrained(tmp_path)
    key = "model.layers.0.self_attn.q_proj.weight_block_offset"
    rewrite(tmp_path, lambda tensors: tensors.update({key: damage(tensors[key])}))
    with pytest.raises(CheckpointError, match=f"{key}.*{message}"):
        hq.load(tmp_path)


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        (on("Q4_K", bypass_divisibility_checks=True), {}, "does not divide"),
        (on("Q3_K", "TEQModifier", folding=False), {}, "for integer weights"),
        (on("Q3_K", use_double_quant=True), {}, "for integer weights"),
        (on({"weights": {"type": "iq2_wide"}}), {}, "only holds tensors of GGUF files"),
        (on("Q3_K"), {"runtime": "vllm"}, "vLLM could not load"),
    ],
)
def test_what_a_grid_rules_out_is_refused(recipe, options, message, tmp_path):
    with pytest.raises(RecipeError, match=message):
        prepare(models.saved(tmp_path, intermediate_size=48), None, recipe, **options)
