"""The commands on other makers' checkpoints, in folders and on the Hub."""

import json
import shutil

import pytest
from support import models
from support.hub import NEAREST, byte_tokenizer, read_folder
from support.other_formats import AWQ, GPTQ, MODELOPT, error, weight_only, write_fp8
from transformers import AutoModelForCausalLM

from hf_quant_plugin import load

pytestmark = pytest.mark.slow


@pytest.fixture
def fp8(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tiny-FP8")
    return write_fp8(tmp_path / "tiny-FP8", "byte_llama")


def test_inspect_and_convert(cli, tmp_path):
    assert cli("inspect", GPTQ, "--json").json["dialect"] == "gptq"
    assert cli("convert", AWQ, "-o", tmp_path / "dense", "--json").json["format"] == "dense"
    assert error(AutoModelForCausalLM.from_pretrained(tmp_path / "dense"), AWQ) < 5e-3
    done = cli("convert", AWQ, "--packed", "-o", tmp_path / "packed")
    assert "pack-quantized" in done.out
    assert "vLLM" not in done.err
    assert error(weight_only(tmp_path / "packed"), AWQ) < 2e-3
    assert "g_idx is no longer read" in cli("convert", GPTQ, "--packed", "-o", tmp_path / "shuffled").err
    assert "convert --packed" in cli("push", AWQ, "team/copy").error


def test_generate_and_eval(fp8, cli, tmp_path):
    assert cli("generate", fp8, "Hello", "--max-new-tokens", 2).status == 0
    cli("convert", fp8, "-o", tmp_path / "dense")
    assert 0 < cli("eval", fp8, "--base-model", tmp_path / "dense", "--num-samples", 2, "--json").json["kl"] < 0.1


def test_quantize_from_the_hub_names_the_quantized_source(fp8, hub, data, cli):
    hub.add("team/tiny-FP8", read_folder(fp8))
    arguments = ["--dataset", data, "--num-samples", 2, "--push", "team/tiny-W4A16", "--json"]
    report = cli("quantize", "team/tiny-FP8", *arguments).json
    assert report["bytes_before"] == cli("inspect", fp8, "--json").json["file_bytes"]
    card = hub.files("team/tiny-W4A16")["README.md"].decode()
    assert "base_model: team/tiny-FP8" in card
    assert card.count("The source, team/tiny-FP8, was already quantized (fp8: fp8 block 16x16") == 1
    assert models.distance(*(models.logits(weight_only(name), models.IDS) for name in ("team/tiny-W4A16", fp8))) < 0.5


def test_a_config_in_a_file_of_its_own_on_the_hub(hub, cli, tmp_path):
    files = read_folder(MODELOPT)
    config = {key: value for key, value in json.loads(files["config.json"]).items() if key != "quantization_config"}
    hub.add("team/old", files | {"config.json": json.dumps(config).encode()})
    assert cli("inspect", "team/old", "--json").json["dialect"] == "modelopt"
    assert (
        len(cli("quantize", "team/old", "-r", NEAREST, "--group-size", 32, "--dry-run", "--json").json["layers"]) == 16
    )
    assert not list((tmp_path / "hf-home").rglob("model.safetensors"))
    shutil.rmtree(tmp_path / "hf-home")
    assert error(AutoModelForCausalLM.from_pretrained("team/old"), MODELOPT) == error(load(MODELOPT), MODELOPT)
