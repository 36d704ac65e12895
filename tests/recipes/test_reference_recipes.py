"""Published recipes, byte for byte, on tiny models of their architectures."""

import json

import pytest
import torch
from support import twins, zoo

from hf_quant_plugin import RecipeError, load, quantize
from hf_quant_plugin.recipes.reader import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::hf_quant_plugin.FallbackWarning")

#: Layers, folds, and the most that the logits of the random twin may move.
EXPECTED = {
    "awq_w4a16_g64.yaml": (565, 120, 0.15),
    "smoothquant_gptq_w8a8.yaml": (862, 92, 0.1),
    "smoothquant_gptq_nvfp4.yaml": (496, 80, 0.5),
    "w4a16_g32_quantization_config.json": (248, 0, 0.3),
    "teq_qconfig.json": (113, 0, 0.4),
}
REFUSED = {
    "autoround_w4a16_g32.yaml": "AutoRound",
    "sparse_2of4_user.yaml": "sparsity",
    "multistage_2of4_finetune_w4a16.yaml": "sparsity",
    "mixed_fp8_int4_user.yaml": "unknown key|Python's syntax",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_reference_recipe(name, shared, tmp_path):
    model, ids, path = twins.TWINS[name](), zoo.tokens(2, 16, seed=1), shared / "recipes" / "reference" / name
    dense = twins.logits(model, ids)
    report = quantize(model, path, dataset=zoo.tokens(2, 48), progress=False)
    layers, folds, error = EXPECTED[name]
    assert (len(report.layers), report.folds) == (layers, folds)
    assert (report.smoothing_error or 0) < 1e-5
    assert zoo.distance(twins.logits(model, ids), dense) < error
    model.save_pretrained(tmp_path)
    assert torch.equal(twins.logits(load(tmp_path), ids), twins.logits(model, ids))
    if name.startswith("w4a16"):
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
        model = zoo.tiny(
            "phi3" if "qkv_proj" in path.read_text() else "mixtral" if "minimax" in path.name else "llama", **wide
        )
        dense = zoo.logits(model, zoo.inputs("llama"))
        report = quantize(model, path, dataset=zoo.tokens(), progress=False)
        assert report.layers, path.name
        assert zoo.distance(zoo.logits(model, zoo.inputs("llama")), dense) < 0.3, path.name
