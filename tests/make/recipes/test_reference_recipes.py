"""Published recipes, byte for byte, and ours in the same forms, on tiny models of their architectures."""

import json

import pytest
import torch
from support import models
from support.packing import FIXTURES

from hf_quant_plugin import RecipeError, load, quantize
from hf_quant_plugin.make.recipes.load_recipe import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")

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
def test_published_recipe(name, shared, tmp_path):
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
        model = models.tiny(
            "phi3" if "qkv_proj" in path.read_text() else "mixtral" if "minimax" in path.name else "llama", **wide
        )
        dense = models.logits(model, models.inputs("llama"))
        report = quantize(model, path, dataset=models.tokens(), progress=False)
        assert report.layers, path.name
        assert models.distance(models.logits(model, models.inputs("llama")), dense) < 0.3, path.name
