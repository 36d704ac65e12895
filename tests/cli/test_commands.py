"""Each command, called in this process."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers as tf
import yaml
from safetensors.torch import load_file
from support.hub import FIXTURES, NEAREST, read_folder
from support.packing import packed_layers

from hf_quant_plugin import load, quantize

COMMANDS = ["quantize", "generate", "chat", "serve", "inspect", "eval", "convert", "push"]


def test_help_and_usage_errors_import_no_torch():
    script = f"""
import runpy, sys
from hf_quant_plugin.cli import main
assert [main([*command, "--help"]) for command in [[], *([name] for name in {COMMANDS})]] == [0] * 9
assert (main([]), main(["quantize"]), main(["quantize", "model"])) == (0, 2, 1)
assert not {{"torch", "transformers", "huggingface_hub"}} & sys.modules.keys()
sys.argv[1:] = ["--version"]
runpy.run_module("hf_quant_plugin.cli", run_name="__main__")"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("hf-quant 0.")


def test_quantize_gives_what_the_function_gives(base, data, cli, tmp_path):
    result = cli("quantize", base, "--output", tmp_path / "out", "--dataset", data, "--num-samples", 2, "--seed", 1)
    assert result.status == 0
    assert "Quantized 14 layers to int4 group 64" in result.out
    assert "Quality has not been measured" in (tmp_path / "out/README.md").read_text()
    model = tf.AutoModelForCausalLM.from_pretrained(base)
    quantize(model, dataset=data, num_samples=2, seed=1, progress=False)
    model.save_pretrained(tmp_path / "memory")
    ours, theirs = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "memory"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_result_is_replaced_only_on_request(base, cli, tmp_path):
    command = ["quantize", base, "-o", tmp_path / "out", "-r", NEAREST, "--quiet"]
    assert cli(*command).err == ""
    assert "--overwrite" in cli(*command).error
    assert cli(*command, "--overwrite", "--group-size", -1, "--json").json["layers"][0]["scheme"] == "int4 channel"


def test_a_limit_without_a_push_keeps_the_folder_and_fails(base, cli, tmp_path):
    result = cli("quantize", base, "-o", tmp_path / "out", "-r", NEAREST, "--max-kl", 1e-9)
    assert "above the limit" in result.error
    assert "Quality: KL" in result.out
    assert packed_layers(load(tmp_path / "out"))


def test_a_dry_run_downloads_no_weights_and_writes_nothing(hub, base, cli, tmp_path):
    hub.add("team/base", base)
    command = ["quantize", "team/base", "--dry-run", "-o", tmp_path / "out", "--push", "team/small"]
    text, plan = cli(*command).out, cli(*command, "--json").json
    assert all(words in text for words in ("Quantize 14 layers", "Leave dense: lm_head", "Tensor-parallel sizes: 1."))
    assert len(plan["layers"]) == 14
    assert plan["vllm"]["tensor_parallel"] == [1]
    assert plan["estimate"]["output_bytes"] > 0
    assert plan["quantization_config"]["format"] == "pack-quantized"
    assert not list(tmp_path.glob("out*")) + list((tmp_path / "hf-home").rglob("*.safetensors"))
    assert not any(request.startswith(("POST", "PUT")) for request in hub.requests)


def test_a_dry_run_says_what_vllm_would_refuse(base, cli):
    recipe = NEAREST.replace("[lm_head]", "[lm_head, 're:.*v_proj']")
    assert "cannot load" in cli("quantize", base, "--dry-run", "-r", recipe).out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("quantise BASE", 2, "hf-quant --help"),
        ("quantize BASE -o OUT --seed x", 2, "--seed"),
        ("quantize BASE -o OUT --dtype int3", 2, "--dtype"),
        ("quantize BASE", 1, "--output DIR"),
        ("quantize BASE -o OUT --private", 1, "--private needs --push"),
        ("quantize BASE -o OUT --revision v1", 1, "--model-revision"),
        ("quantize BASE -o BASE", 1, "source model"),
        ("quantize BASE -o OUT -r W4A61", 1, "Did you mean"),
        ("quantize BASE -o OUT --group-size 48", 1, "--group-size"),
        ("quantize BASE -o OUT --num-samples 0", 1, "--num-samples"),
        ("quantize BASE -o OUT -d none.jsonl", 1, "none.jsonl"),
        ("quantize BASE -o OUT --device gpu", 1, "'gpu'"),
        ("quantize BASE -o OUT --memory-budget lots", 1, "--memory-budget"),
        ("quantize BASE -o OUT --max-shard-size big", 1, "'big'"),
        ("quantize BASE -o OUT --size 70kB --size 110kB", 2, "separate them by commas"),
        ("quantize BASE -o OUT --fold --no-fold", 2, "--fold or --no-fold is given 2 times"),
        ("quantize BASE --push team/small --private --public", 2, "--private or --public"),
        ("quantize BASE -o OUT --method rtn --num-samples 4", 1, "--num-samples has no effect"),
        ("quantize BASE -o OUT --method gptq --fold", 1, "--fold (fold=True) has no effect"),
        ("quantize BASE -o OUT --method awq --no-fold", 1, "AWQ works by folding"),
        ("quantize BASE -o OUT --ignore *", 1, "Shorten --ignore"),
        ("quantize BASE -o OUT --model-revision v1", 1, "is local"),
        ("quantize BASE -o OUT.gguf --max-shard-size 1GB", 1, "single file"),
        ("generate BASE hi --seed 1", 1, "--temperature"),
        ("generate BASE hi --backend int8", 1, "has none"),
        ("generate BASE hi --base-model BASE", 1, "leave out --base-model"),
        ("chat BASE --revision v1", 1, "is local"),
        ("inspect BASE --revision v1", 1, "is local"),
        ("inspect W4A16 --revision v1", 1, "not for a recipe"),
        ("eval BASE --text-column text", 1, "give both"),
        ("eval BASE --base-model BASE --task-shots 1", 1, "needs --tasks"),
        ("convert BASE -o OUT --dense --packed", 2, "--dense or --packed"),
        ("convert BASE -o OUT --revision v1", 1, "is local"),
        ("quantize BASE --push a/b/c", 1, "owner/name"),
        ("quantize team/nothing -o OUT", 1, "no model on the Hub"),
        ("quantize ./nothing -o OUT", 1, "neither a folder"),
        ("generate BASE hi --dtype int3", 2, "--dtype"),
        ("generate BASE hi --backend quick", 1, "quick"),
        ("chat BASE --device gpu", 1, "'gpu'"),
        ("serve BASE --port 0", 2, "--port"),
        ("inspect recipe.yaml", 1, "neither a file nor a preset"),
        ("inspect ./nothing", 1, "nothing"),
        ("eval BASE --max-kl -1", 1, "--max-kl"),
        ("convert BASE -o BASE", 1, "BASE"),
        ("push nothing team/small", 2, "does not exist"),
        ("push BASE team/small", 1, "not quantized"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing_behind(
    hub, base, cli, tmp_path, monkeypatch, arguments, status, words
):
    monkeypatch.chdir(tmp_path)
    before = read_folder(base.rename("BASE"))
    result = cli(*arguments.split())
    assert result.status == status
    assert result.out == ""
    assert words in result.error
    assert read_folder(tmp_path / "BASE") == before
    assert not list(tmp_path.glob("OUT*"))
    assert not hub.repos


def test_interrupts_and_bugs(base, cli, tmp_path, monkeypatch):
    def fail_with(error):
        def run(*_):
            raise error

        monkeypatch.setattr("hf_quant_plugin.make.calibration.runner.run", run)
        return cli("quantize", base, "-o", tmp_path / "out")

    interrupted = fail_with(KeyboardInterrupt())
    assert interrupted.status == 130
    assert "same command" in interrupted.err
    assert "RuntimeError: two lines (HF_QUANT_DEBUG" in fail_with(RuntimeError("two\n\x1blines")).error
    monkeypatch.setenv("HF_QUANT_DEBUG", "1")
    with pytest.raises(RuntimeError):
        fail_with(RuntimeError())


def test_inspect_tells_checkpoints_from_recipes(hub, packed, cli):
    hub.add("team/small", packed)
    for source in (packed, packed / "model.safetensors", "team/small"):
        (group,) = cli("inspect", source, "--json").json["groups"]
        assert (group["scheme"], len(group["layers"]), round(group["bits_per_weight"], 1)) == ("int4 group 64", 14, 4.5)
    assert "int4 group 64" in cli("inspect", packed).out
    for source in (packed / "recipe.yaml", packed / "config.json", "w4a16", NEAREST):
        assert yaml.safe_load(cli("inspect", source).out) == cli("inspect", source, "--json").json
        assert '"num_bits": 4' in cli("inspect", source, "--json").out


def test_eval_prints_and_applies_a_limit(base, packed, data, cli):
    command = ["eval", packed, "--base-model", base, "-d", data, "--num-samples", 3, "--max-length", 11]
    quality = cli(*command, "--json").json
    assert (quality["tokens"], quality["text"]) == (30, "a local file")
    assert f"KL {quality['kl']:.3g}" in cli(*command, "--max-kl", 2 * quality["kl"]).out
    assert "above the limit" in cli(*command, "--max-kl", quality["kl"] / 2).error


def test_convert_writes_the_same_model_dense(packed, cli, tmp_path):
    assert cli("convert", packed, "-o", tmp_path / "dense", "--json").json["portable"]
    assert "quantization_config" not in json.loads((tmp_path / "dense/config.json").read_text())
    ids = torch.arange(20)[None]
    torch.testing.assert_close(load(tmp_path / "dense")(ids).logits, load(packed, backend="reference")(ids).logits)


def test_neural_compressor_folders_are_converted_before_a_push(hub, cli, tmp_path):
    folder = shutil.copytree(FIXTURES / "teq_asym_g128_lm_head", tmp_path / "teq")
    (folder / "expected.safetensors").unlink()
    assert "hf-quant convert" in cli("push", folder, "team/small").error
    assert "hf-quant convert" in cli("push", FIXTURES / "teq_sym_folded_hf", "team/small").error
    assert "Only this plugin" in cli("convert", folder, "-o", tmp_path / "out").out
    assert cli("push", tmp_path / "out", "team/small").status == 0
    assert b"at run time" in hub.files("team/small")["README.md"]
