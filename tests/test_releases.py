"""What earlier releases stored must open, whole."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file
from support.models import distance, logits

from hf_quant_plugin import evaluate, load
from hf_quant_plugin.checkpoint.report import Report
from hf_quant_plugin.cli import main

STORED = sorted(path.parent for path in Path(__file__).parent.glob("fixtures/releases/*/*/recipe.yaml"))
each_checkpoint = pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


@each_checkpoint
def test_a_checkpoint_gives_the_same_logits(folder):
    expected = load_file(folder / "expected.safetensors")
    with torch.no_grad():
        found = load(folder, backend="reference", dtype=torch.float32)(expected["input_ids"]).logits
    # Another CPU may round a quantized activation the other way.
    tolerance = 1e-5 if "input_activations" not in (folder / "config.json").read_text() else 0.05
    assert distance(found, expected["logits"]) < tolerance


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    return whole == part


@each_checkpoint
def test_a_recipe_and_a_report_keep_every_value(folder, capsys):
    assert main(["inspect", str(folder / "recipe.yaml"), "--json"]) == 0
    assert contains(json.loads(capsys.readouterr().out), yaml.safe_load((folder / "recipe.yaml").read_text()))
    stored = json.loads((folder / "hf_quant_report.json").read_text())
    assert contains(Report.load(folder).model_dump(mode="json"), stored)


@pytest.mark.parametrize("release", sorted({folder.parent for folder in STORED}), ids=lambda folder: folder.name)
def test_a_checkpoint_is_measured_against_its_base(release):
    assert 1e-5 < evaluate(release / "preset_w4a16", release / "dense", progress=False).kl < 0.01


def test_an_adapter_keeps_the_folds_that_it_was_trained_on():
    release = Path(__file__).parent / "fixtures/releases/0.2.0"
    expected = load_file(release / "adapter/expected.safetensors")
    for base, tolerance in (("size_target", 1e-3), ("dense", 0.1)):
        model = PeftModel.from_pretrained(load(release / base, dtype=torch.float32), release / "adapter")
        assert distance(logits(model, expected["input_ids"]), expected["logits"]) < tolerance
