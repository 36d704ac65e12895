"""From a dense model to a GGUF file, and on to the loopback Hub."""

import json
import re
import shlex

import pytest
import transformers as tf
from huggingface_hub import ModelCard
from support import exports, models
from support.hub import save_base
from support.runs import edit_json

from hf_quant_plugin import quantize_and_push
from hf_quant_plugin.hub import jobs, upload

QUICK = ("--method", "rtn", "--quiet")
BESIDE = {".gitattributes", "README.md", "LICENSE", "layer_error.png", "recipe.yaml", "hf_quant_report.json"}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_one_step_writes_only_the_file_and_it_is_that_of_two_steps(cli, base, data, out, tmp_path):
    options = ("--runtime", "llama.cpp", "--dataset", data, "--num-samples", 4, "--json")
    result = cli("quantize", base, "-o", out / "model.gguf", *options).json
    assert names_in(out) == ["model.gguf"]
    assert result["gguf"]["file_bytes"] == (out / "model.gguf").stat().st_size
    types = exports.read(out / "model.gguf")[1]
    assert {kind for name, kind in types.items() if re.search(r"attn_[qkvo]|ffn_[gud]", name)} == {"Q4_0"}
    assert types["token_embd.weight"] == "Q8_0" and "output.weight" not in types
    assert cli("quantize", base, "-o", tmp_path / "model", *options).status == 0
    assert exports.export(tmp_path / "model").path.read_bytes() == (out / "model.gguf").read_bytes()


@pytest.mark.parametrize("family", ["llama3", "granite_moe"])
def test_a_size_is_that_of_the_whole_file(cli, data, out, tmp_path, family):
    model = exports.saved(tmp_path / "dense", exports.tiny(family), exports.tokenizer("gpt-2"))
    assert cli("quantize", model, "-o", out / "plain.gguf", *QUICK).status == 0
    size = (out / "plain.gguf").stat().st_size + 8000
    result = cli("quantize", model, "-o", out / "sized.gguf", "--size", size, "-d", data, "--num-samples", 2, *QUICK)
    assert result.status == 0, result.err
    assert 0.96 * size < (out / "sized.gguf").stat().st_size <= size
    assert set(exports.read(out / "sized.gguf")[1].values()) <= {"Q4_0", "Q5_0", "Q8_0", "F32"}


@pytest.mark.parametrize(
    ("options", "change", "words"),
    [
        (["--recipe", "FP8_DYNAMIC"], {}, "No GGUF type holds"),
        (["--group-size", 16], {}, "16 do here"),
        (["--runtime", "vllm"], {}, "leave out --runtime"),
        ([], {"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_what_could_not_be_written_is_refused_before_any_work(cli, hub, base, out, options, change, words):
    edit_json(base / "config.json", **change)
    assert words in cli("quantize", base, "-o", out / "model.gguf", "--push", "team/small", *options).error
    assert not names_in(out) and not hub.repos


def test_another_architecture_and_an_existing_file_are_refused_in_a_dry_run(cli, base, out, tmp_path):
    gpt2 = save_base(tmp_path / "gpt2", models.tiny("gpt2"))
    assert "GPT2LMHeadModel" in cli("quantize", gpt2, "-o", out / "model.gguf", "--dry-run").error
    (out / "model.gguf").touch()
    assert "--overwrite" in cli("quantize", base, "-o", out / "model.gguf", "--dry-run").error


def test_a_failure_to_write_the_file_keeps_the_quantized_model(cli, base, out, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(jobs, "write_gguf", fail)
    result = cli("quantize", base, "-o", out / "model.gguf", *QUICK)
    assert "No space" in result.error
    assert cli(*shlex.split(re.search("hf-quant (convert .*)", result.err)[1])).status == 0
    assert (out / "model.gguf").is_file()


def test_a_push_publishes_the_file_with_a_measured_card(cli, hub, base, out, tmp_path):
    hub.add("team/base", base)
    result = cli("quantize", "team/base", "-o", out / "tiny.gguf", "--push", "team/tiny-GGUF", "--json", *QUICK).json
    files = hub.files("team/tiny-GGUF")
    assert files.keys() == BESIDE | {"tiny.gguf"} and names_in(out) == ["tiny.gguf"]
    assert files["tiny.gguf"] == (out / "tiny.gguf").read_bytes()
    assert not any(str(tmp_path).encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.license_name, card.data.library_name) == (
        "team/base",
        "tiny-licence",
        "gguf",
    )
    assert "gguf" in card.data.tags and "compressed-tensors" not in card.data.tags
    assert json.loads(files["hf_quant_report.json"])["quality"]["kl"] == result["quality"]["kl"] > 0
    assert f"| {result['quality']['kl']:.3g} |" in card.text
    assert "llama-cli --hf-repo team/tiny-GGUF --hf-file tiny.gguf" in card.text
    assert "ollama run hf.co/team/tiny-GGUF:tiny.gguf" in card.text
    assert "vLLM" not in card.text and "from_pretrained" not in card.text

    (tmp_path / "recipe.yaml").write_bytes(files["recipe.yaml"])
    (tmp_path / "again").mkdir()
    places = {"recipe.yaml": tmp_path / "recipe.yaml", "tiny.gguf": tmp_path / "again/tiny.gguf"}
    again = cli(*(places.get(word, word) for word in shlex.split(re.search("hf-quant (quantize .*)", card.text)[1])))
    assert again.status == 0 and places["tiny.gguf"].read_bytes() == files["tiny.gguf"]


@pytest.mark.parametrize("in_memory", [False, True])
def test_without_an_output_the_file_is_named_for_the_repository_and_its_type(hub, base, in_memory):
    model = tf.AutoModelForCausalLM.from_pretrained(base) if in_memory else base
    hub.add("team/tiny-GGUF", {"tiny-Q8_0.gguf": b"another", "config.json": b"{}"})
    quantize_and_push(model, "team/tiny-GGUF", runtime="llama.cpp", method="rtn", progress=False)
    assert hub.files("team/tiny-GGUF").keys() == BESIDE | {"tiny-Q4_0.gguf", "tiny-Q8_0.gguf", "config.json"}


def test_a_failed_push_names_a_command_that_completes_it(cli, hub, base, out, monkeypatch):
    monkeypatch.setattr(upload, "RETRY_WAITS", ())
    hub.fail("/commit/", 500, times=1)
    error = cli("quantize", base, "-o", out / "tiny.gguf", "--push", "team/tiny", *QUICK).error
    assert cli(*shlex.split(error.partition("To retry: hf-quant ")[2])).status == 0
    assert hub.files("team/tiny").keys() == BESIDE | {"tiny-Q4_0.gguf"}


def test_a_file_never_replaces_a_model_for_transformers(cli, hub, base, packed, out):
    hub.add("team/small", packed)
    assert "team/small-GGUF" in cli("quantize", base, "-o", out / "a.gguf", "--push", "team/small", *QUICK).error
    assert len(hub.repos["team/small"].commits) == 1 and not names_in(out)


def test_a_model_over_the_kl_limit_is_not_pushed(cli, hub, base, out):
    error = cli("quantize", base, "-o", out / "a.gguf", "--push", "team/small", "--max-kl", 0, *QUICK).error
    assert "--gguf" in error and hub.files("team/small").keys() == {".gitattributes"}
