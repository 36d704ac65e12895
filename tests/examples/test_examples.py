"""Every example, as a script, on a tiny model."""

import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from support import models
from support.hub import FIXTURES, save_base

from hf_quant_plugin import load

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture(scope="module")
def one_block(tmp_path_factory):
    """A model that is quick to calibrate. Tests must not change it."""
    return save_base(tmp_path_factory.mktemp("one_block"), models.tiny("byte_llama", num_hidden_layers=1))


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_no_example_goes_untested():
    tested = set(re.findall(r'example\("(\w+)"', Path(__file__).read_text()))
    assert tested == {path.stem for path in EXAMPLES.glob("*.py")}


def test_load(example, packed):
    assert re.match(r"PackedLinear.*int4 group 64.*\nThe sky is blue because", example("load", packed))


def test_quantize_while_loading(example, one_block, tmp_path):
    example("quantize_while_loading", one_block, tmp_path / "out")
    assert "int4" in repr(load(tmp_path / "out"))


def test_quantize_and_push(example, hub, one_block, data):
    assert f"{hub.url}/team/small/commit/" in example("quantize_and_push", one_block, "team/small", data)
    assert hub.repos["team/small"].private


def test_algorithms(example, one_block, data):
    scores = {name: float(kl) for name, kl in re.findall(r"(\w+) +KL ([\d.]+)", example("algorithms", one_block, data))}
    assert scores.keys() == {"awq", "gptq", "rtn", "smoothquant", "teq", "default"}
    assert 0 < scores["smoothquant"] < min(scores["rtn"], scores["default"]) <= max(scores.values()) < 0.5


def test_neural_compressor(example, tmp_path):
    original = FIXTURES / "teq_asym_g128_lm_head"
    folder = shutil.copytree(original, tmp_path / "teq", ignore=shutil.ignore_patterns("config.json"))
    assert "input scales" in example("neural_compressor", folder, original)


def test_lora(example, packed, tmp_path):
    from peft import PeftModel

    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", example("lora", packed, tmp_path / "adapter"))]
    assert losses[-1] < 0.85 * losses[0]
    ids = tf.AutoTokenizer.from_pretrained(packed)("The harbour opens at six.", return_tensors="pt").input_ids
    with torch.no_grad():
        assert PeftModel.from_pretrained(load(packed), tmp_path / "adapter")(ids, labels=ids).loss < 0.85 * losses[0]


def test_demo(example, one_block, tmp_path):
    out = example("demo", one_block, tmp_path / "out")
    kernel = load(tmp_path / "out").model.layers[0].mlp.up_proj.kernel_name
    assert re.search(rf"bfloat16 .* torch .*\n.*Quantized .* MB .* {kernel} .* \d", out)
    assert "sky blue?" in out
