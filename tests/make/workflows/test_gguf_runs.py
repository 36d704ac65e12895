"""From a dense model to a GGUF file, and on to the loopback Hub."""

import contextlib
import json
import os
import re
import shlex
import signal
import sys
from dataclasses import replace

import pytest
import transformers as tf
from huggingface_hub import ModelCard, close_session
from support import exports, models
from support.hub import save_base
from support.runs import KILLED, Child, edit_json

from hf_quant_plugin import quantize_and_push
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.cli import main
from hf_quant_plugin.write.runtimes.table import file_format_named
from hf_quant_plugin.write.saving.staging import Staging

pytestmark = pytest.mark.slow

GGUF = file_format_named("gguf")
QUICK = ("--method", "rtn", "--quiet")
BESIDE = {".gitattributes", "README.md", "LICENSE", "layer_error.png", "recipe.yaml", "hf_quant_report.json"}


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def no_calibration_later(monkeypatch):
    """Returns a function after whose call the test fails if a model is quantized."""
    runner = "hf_quant_plugin.make.calibration.runner.run"
    return lambda: monkeypatch.setattr(runner, lambda *_: pytest.fail("quantized again"))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def gguf_files(hub):
    return {name: data for name, data in hub.files("team/tiny-GGUF").items() if name.endswith(".gguf")}


def reproduced(cli, files, folder, name):
    """The file that the commands on the card make in a new folder."""
    folder.mkdir()
    with contextlib.chdir(folder):
        (folder / "recipe.yaml").write_bytes(files["recipe.yaml"])
        for command in re.findall("(?m)^hf-quant (.*)", files["README.md"].decode()):
            assert cli(*shlex.split(command)).status == 0
    return (folder / name).read_bytes()


def test_one_step_writes_only_the_file_and_it_is_that_of_two_steps(cli, base, data, out, tmp_path):
    options = ("--runtime", "llama.cpp", "--dataset", data, "--num-samples", 1, "--json")
    result = cli("quantize", base, "-o", out / "model.gguf", *options).json
    assert names_in(out) == ["model.gguf"]
    assert result["gguf"]["file_bytes"] == (out / "model.gguf").stat().st_size
    types = exports.read(out / "model.gguf")[1]
    assert {kind for name, kind in types.items() if re.search(r"attn_[qkvo]|ffn_[gud]", name)} == {"Q4_0"}
    assert types["token_embd.weight"] == "Q8_0"
    assert "output.weight" not in types
    assert cli("quantize", base, "-o", tmp_path / "model", *options).status == 0
    assert exports.export(tmp_path / "model").path.read_bytes() == (out / "model.gguf").read_bytes()


@pytest.mark.parametrize("family", ["llama3", "granite_moe"])
def test_a_size_is_that_of_the_whole_file(cli, data, out, tmp_path, family):
    model = exports.saved(tmp_path / "dense", exports.tiny(family), exports.tokenizer("gpt-2"))
    assert cli("quantize", model, "-o", out / "plain.gguf", *QUICK).status == 0
    size = (out / "plain.gguf").stat().st_size + 8000
    result = cli("quantize", model, "-o", out / "sized.gguf", "--size", size, "-d", data, "--num-samples", 1, *QUICK)
    assert result.status == 0, result.err
    assert 0.96 * size < (out / "sized.gguf").stat().st_size <= size
    assert set(exports.read(out / "sized.gguf")[1].values()) <= {"IQ4_NL", "Q4_0", "Q5_0", "Q5_1", "Q8_0", "F32"}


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
    assert not names_in(out)
    assert not hub.repos


def test_another_architecture_and_an_existing_file_are_refused_in_a_dry_run(cli, base, out, tmp_path):
    opt = save_base(tmp_path / "opt", models.tiny("opt"))
    assert "OPTForCausalLM" in cli("quantize", opt, "-o", out / "model.gguf", "--dry-run").error
    (out / "model.gguf").touch()
    assert "--overwrite" in cli("quantize", base, "-o", out / "model.gguf", "--dry-run").error


def test_a_failure_to_write_the_file_keeps_the_quantized_model(cli, base, out, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    write = type(GGUF).write
    monkeypatch.setattr(type(GGUF), "write", fail)
    result = cli("quantize", base, "-o", out / "model.gguf", *QUICK)
    monkeypatch.setattr(type(GGUF), "write", write)
    assert "No space" in result.error
    assert cli(*shlex.split(re.search("hf-quant (convert .*)", result.err)[1])).status == 0
    assert (out / "model.gguf").is_file()


def test_a_push_publishes_the_file_with_a_measured_card(cli, hub, base, out, tmp_path):
    hub.add("team/base", base)
    result = cli("quantize", "team/base", "-o", out / "tiny.gguf", "--push", "team/tiny-GGUF", "--json", *QUICK).json
    files = hub.files("team/tiny-GGUF")
    assert files.keys() == BESIDE | {"tiny.gguf"}
    assert names_in(out) == ["tiny.gguf"]
    assert files["tiny.gguf"] == (out / "tiny.gguf").read_bytes()
    assert not any(str(tmp_path).encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "team/base"
    assert card.data.license_name == "tiny-licence"
    assert card.data.library_name == "gguf"
    assert "gguf" in card.data.tags
    assert "compressed-tensors" not in card.data.tags
    assert json.loads(files["hf_quant_report.json"])["quality"]["kl"] == result["quality"]["kl"] > 0
    assert f"| {result['quality']['kl']:.3g} |" in card.text
    assert "llama-cli --hf-repo team/tiny-GGUF --hf-file tiny.gguf" in card.text
    assert "ollama run hf.co/team/tiny-GGUF:tiny.gguf" in card.text
    assert "vLLM" not in card.text
    assert "from_pretrained" not in card.text

    assert reproduced(cli, files, tmp_path / "again", "tiny.gguf") == files["tiny.gguf"]


def test_the_commands_on_the_card_of_a_repacked_folder_make_its_file(cli, hub, base, out, tmp_path):
    hub.add("team/base", base)
    assert cli("quantize", "team/base", "-o", out, *QUICK).status == 0
    assert cli("push", out, "team/tiny-GGUF", "--gguf").status == 0
    files = hub.files("team/tiny-GGUF")
    (name,) = gguf_files(hub)
    assert reproduced(cli, files, tmp_path / "again", name) == files[name]


@pytest.mark.parametrize("in_memory", [False, True])
def test_without_an_output_the_file_is_named_for_the_repository_and_its_type(hub, base, in_memory):
    model = tf.AutoModelForCausalLM.from_pretrained(base) if in_memory else base
    hub.add("team/tiny-GGUF", {"tiny-Q8_0.gguf": b"another", "config.json": b"{}"})
    quantize_and_push(model, "team/tiny-GGUF", runtime="llama.cpp", method="rtn", progress=False)
    assert hub.files("team/tiny-GGUF").keys() == BESIDE | {"tiny-Q4_0.gguf", "tiny-Q8_0.gguf", "config.json"}


def test_a_failed_push_of_a_named_file_names_a_command_that_completes_it(cli, hub, base, out):
    hub.fail("/commit/", 403, times=1)
    error = cli("quantize", base, "-o", out / "tiny.gguf", "--push", "team/tiny", *QUICK).error
    assert cli(*shlex.split(error.partition("To retry: hf-quant ")[2])).status == 0
    assert hub.files("team/tiny").keys() == BESIDE | {"tiny-Q4_0.gguf"}


def test_a_file_never_replaces_a_model_for_transformers(cli, hub, base, packed, out):
    hub.add("team/small", packed)
    assert "team/small-GGUF" in cli("quantize", base, "-o", out / "a.gguf", "--push", "team/small", *QUICK).error
    assert len(hub.repos["team/small"].commits) == 1
    assert not names_in(out)


def test_a_model_over_the_kl_limit_is_not_pushed(cli, hub, base, out):
    error = cli("quantize", base, "-o", out / "a.gguf", "--push", "team/small", "--max-kl", 0, *QUICK).error
    assert "--gguf" in error
    assert hub.files("team/small").keys() == {".gitattributes"}


def test_a_second_file_of_the_same_type_gets_its_own_name_and_row(cli, hub, base):
    push = ("quantize", base, "--runtime", "llama.cpp", "--push", "team/tiny-GGUF", "--json", *QUICK)
    hub.add("team/tiny-GGUF", {"theirs.gguf": b"theirs"})
    first = cli(*push).json
    before, commit = gguf_files(hub), hub.repos["team/tiny-GGUF"].at().sha
    second = cli(*push, "--ignore", "q_proj").json
    after = gguf_files(hub)
    assert after.items() > before.items()

    (added,) = after.keys() - before.keys()
    parts = hub.files("team/tiny-GGUF")["README.md"].decode().split("## Details")
    rows, details = (dict(re.findall(r"(?m)^\| (\S+\.gguf) (.*)", part)) for part in parts)
    assert rows.keys() == after.keys()
    assert f"| {first['quality']['kl']:.3g} |" in rows["tiny-Q4_0.gguf"]
    assert f"/blob/{commit}/README.md" in details["tiny-Q4_0.gguf"]
    assert f"| {second['quality']['kl']:.3g} |" in rows[added]

    assert cli(*push, "--ignore", "q_proj").status == 0
    assert gguf_files(hub) == after


def test_a_name_that_the_repository_has_is_refused_before_any_work(cli, hub, base, out):
    hub.add("team/tiny-GGUF", {"a.gguf": b"theirs"})
    command = ("quantize", base, "-o", out / "a.gguf", "--push", "team/tiny-GGUF", *QUICK)
    assert "different GGUF file" in cli(*command).error
    assert not names_in(out)
    assert cli(*command, "--overwrite").status == 0
    assert gguf_files(hub) == {"a.gguf": (out / "a.gguf").read_bytes()}


def test_ollamas_settings_are_pushed_until_someone_edits_them(cli, hub, base, out):
    edit_json(base / "generation_config.json", do_sample=True, temperature=0.5)
    assert cli("quantize", base, "-o", out, "--runtime", "llama.cpp", "--eval", *QUICK).status == 0
    assert cli("push", out, "team/tiny-GGUF", "--gguf").status == 0
    assert json.loads(hub.files("team/tiny-GGUF")["params"])["temperature"] == 0.5
    hub.repos["team/tiny-GGUF"].commit("main", hub.files("team/tiny-GGUF") | {"params": b"{}"}, "Edit")
    assert cli("push", out, "team/tiny-GGUF", "--gguf").status == 0
    assert hub.files("team/tiny-GGUF")["params"] == b"{}"


def test_a_name_that_is_no_tag_for_ollama_goes_through_a_modelfile(packed, out):
    file = GGUF.write(CheckpointSource.of(packed), out / "model.gguf")
    for name in ("a b.gguf", "a+b.gguf", "-a.gguf", "a" * 76 + ".gguf"):
        commands = replace(file, path=out / name).commands("team/tiny", name)["Ollama"]
        assert "ollama create" in commands
        assert "hf.co/" not in commands


def kill_at(event, path):
    """Kill this process just before its first such operation on a path with this ending."""

    def hook(seen, arguments):
        if seen == event and any(str(argument).endswith(path) for argument in arguments[:2]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


#: From the moment that the folder is complete. The draft's report is written between the file and the upload.
FILE_STEPS = {
    "before the resume state goes": ("shutil.rmtree", "journal"),
    "before the file is renamed": ("os.rename", "draft/tiny.gguf"),
    "before the upload": ("os.symlink", "draft/tiny.gguf"),
    "after the commit": ("os.rename", "tiny.gguf.checkpoint.unfinished/draft"),
}


@pytest.mark.parametrize("step", FILE_STEPS)
def test_a_killed_run_goes_on_without_quantizing_and_leaves_nothing(
    cli, hub, base, out, tmp_path, monkeypatch, no_calibration_later, step
):
    command = [str(word) for word in ("quantize", base, "-o", out / "tiny.gguf", "--push", "team/tiny-GGUF", *QUICK)]
    event, path = FILE_STEPS[step]

    def killed_run():
        close_session()
        publish = Staging.publish
        monkeypatch.setattr(Staging, "publish", lambda staging: (publish(staging), kill_at(event, path)))
        return main(command)

    assert Child(killed_run).result() == KILLED
    no_calibration_later()
    result = cli(*command)
    assert result.status == 0, result.err
    assert names_in(out) == ["tiny.gguf"]
    assert gguf_files(hub) == {"tiny.gguf": (out / "tiny.gguf").read_bytes()}
    assert not list((tmp_path / "hf-home/assets/hf-quant-plugin/drafts").iterdir())


#: The operations of the last step, which removes the folder that the file or the push was made from.
REMOVAL_STEPS = {
    "before the weights go": ("os.remove", "model.safetensors"),
    "before the work folder goes": ("os.rmdir", ".unfinished"),
    "before the record goes": ("os.remove", ".finished"),
}


def kill_during_the_last_removal(command, step="before the weights go"):
    """Run a command in a process that is killed at this step, once the run has begun to remove its folder."""

    def killed_run():
        close_session()

        def hook(event, arguments):
            if event == "os.rename" and str(arguments[1]).endswith(".unfinished/draft"):
                kill_at(*REMOVAL_STEPS[step])

        sys.addaudithook(hook)
        return main([str(word) for word in command])

    assert Child(killed_run).result() == KILLED


@pytest.mark.parametrize("step", REMOVAL_STEPS)
def test_a_run_that_is_killed_during_its_last_removal_ends_well_when_repeated(
    cli, base, out, no_calibration_later, step
):
    command = ("quantize", base, "-o", out / "tiny.gguf", "--json", *QUICK)
    kill_during_the_last_removal(command, step)
    no_calibration_later()
    assert cli(*command).json["gguf"]["file_bytes"] == (out / "tiny.gguf").stat().st_size
    assert names_in(out) == ["tiny.gguf"]
    assert "exists" in cli(*command).error


def test_a_push_that_is_killed_during_its_last_removal_is_not_made_again(
    cli, hub, base, tmp_path, no_calibration_later
):
    command = ("quantize", base, "--push", "small", "--json", *QUICK)
    kill_during_the_last_removal(command)
    no_calibration_later()
    assert cli(*command).json["url"].endswith(hub.repos["team/small"].at().sha)
    assert len(hub.repos["team/small"].commits) == 2
    assert names_in(tmp_path / "hf-home/assets/hf-quant-plugin/pushes") == []


def test_a_run_that_is_killed_during_its_last_removal_is_taken_for_no_other(cli, hub, base, out):
    command = ("quantize", base, "-o", out / "tiny.gguf", *QUICK)
    kill_during_the_last_removal(command)
    assert "exists" in cli(*command, "--recipe", "W8A16").error
    assert "exists" in cli(*command, "--push", "team/tiny-GGUF").error
    (out / "tiny.gguf").write_bytes(b"mine")
    assert "exists" in cli(*command).error
    assert (out / "tiny.gguf").read_bytes() == b"mine"


def test_a_stopped_run_is_neither_taken_for_another_nor_replaces_a_new_file(cli, base, out, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    command = ("quantize", base, "-o", out / "tiny.gguf", *QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(type(GGUF), "write", interrupt)
        assert cli(*command).status == 130
    assert "--overwrite" in cli(*command, "--recipe", "W8A16").error
    (out / "tiny.gguf").write_bytes(b"mine")
    assert "exists" in cli(*command).error
    assert (out / "tiny.gguf").read_bytes() == b"mine"
