"""Published recipes, byte for byte, and ours in the same forms, on tiny models of their architectures."""

import json
import os

import pytest
import torch
from support import models
from support.hub import no_plot  # noqa: F401
from support.packing import FIXTURES

from hf_quant_plugin import RecipeError, load, quantize
from hf_quant_plugin.make.recipes.load_recipe import load_recipe
from hf_quant_plugin.make.recipes.resolve import resolve
from hf_quant_plugin.nn.experts import split_experts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")]

#: The twin, and the most that its logits may move. For the published recipe: layers and folds.
#: For ours, which is for fewer blocks: those blocks, layers and folds.
CASES = {
    "awq_w4a16_g64.yaml": ("diffusion_gemma", 0.15, (565, 120), (2, 37, 8)),
    "smoothquant_gptq_w8a8.yaml": ("glm4_5_air", 0.1, (862, 92), (2, 26, 4)),
    "smoothquant_gptq_nvfp4.yaml": ("qwen3_5_27b", 0.5, (496, 80), (4, 31, 5)),
    "w4a16_g32_quantization_config.json": ("qwen3_5_4b", 0.3, (248, 0), (4, 31, 0)),
    "teq_qconfig.json": ("llama_3_2_1b", 0.4, (113, 0), (1, 8, 0)),
}
REFUSED = {
    "sparse_2of4_user.yaml": "sparsity",
    "multistage_2of4_finetune_w4a16.yaml": "sparsity",
    "mixed_fp8_int4_user.yaml": "unknown key|Python's syntax",
}


@pytest.mark.parametrize("name", CASES)
def test_our_recipe(name, tmp_path):
    twin, error, _, (depth, layers, folds) = CASES[name]
    check(FIXTURES / "recipes" / name, models.tiny(twin, depth=depth), layers, folds, error, tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_a_published_recipe_finds_its_layers_and_folds_at_full_depth(name, shared):
    twin, _, (layers, folds), _ = CASES[name]
    with torch.device("meta"):
        model = models.tiny(twin)
    split_experts(model)
    plan = resolve(load_recipe(shared / "recipes" / "reference" / name), model)
    assert len(plan.weights) == layers
    assert sum(len(selection.mapped or ()) for selection in plan.selections) == folds


@pytest.mark.skipif(
    "HF_QUANT_TEST_FULL_DEPTH" not in os.environ, reason="set HF_QUANT_TEST_FULL_DEPTH; it takes a minute"
)
@pytest.mark.parametrize("name", CASES)
def test_a_published_recipe_runs_at_full_depth(name, shared, tmp_path):
    twin, error, (layers, folds), _ = CASES[name]
    check(shared / "recipes" / "reference" / name, models.tiny(twin), layers, folds, error, tmp_path)


def check(path, model, layers, folds, error, tmp_path):
    ids = models.tokens(2, 16, seed=1)
    dense = models.logits(model, ids)
    report = quantize(model, path, dataset=models.tokens(2, 48), progress=False)
    assert (len(report.layers), report.folds) == (layers, folds)
    assert (report.smoothing_error or 0) < 1e-5
    assert models.distance(models.logits(model, ids), dense) < error
    model.save_pretrained(tmp_path)
    assert torch.equal(models.logits(load(tmp_path), ids), models.logits(model, ids))
    if path.name.startswith("w4a16"):
        given, written = (
            json.loads(path.read_text()),
            json.loads((tmp_path / "config.json").read_text())["quantization_config"],
        )
        assert set(written["ignore"]) == {entry for entry in given["ignore"] if not entry.startswith("mtp")}
        for key, value in written["config_groups"]["group_0"]["weights"].items():
            assert given["config_groups"]["group_0"]["weights"][key] == value


def test_wild_recipes_run_or_are_refused_by_name(shared):
    for path in sorted((shared / "recipes" / "wild").glob("*.yaml")):
        if path.name in REFUSED:
            with pytest.raises(RecipeError, match=REFUSED[path.name]):
                load_recipe(path)
            continue
        wide = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 1}
        family = "mixtral" if "minimax" in path.name else "llama"
        model = models.tiny("phi3" if "qkv_proj" in path.read_text() else family, **wide)
        dense = models.logits(model, models.inputs("llama"))
        report = quantize(model, path, dataset=models.tokens(2, 48), progress=False)
        assert report.layers, path.name
        assert models.distance(models.logits(model, models.inputs("llama")), dense) < 0.3, path.name
