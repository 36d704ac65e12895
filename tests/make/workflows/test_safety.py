"""On every route, a push exposes nothing private, replaces nobody's work, and loses nothing when it fails."""

import shlex
import shutil
import time
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard, snapshot_download
from safetensors.torch import load, load_file
from support.hub import NEAREST, byte_tokenizer, read_folder
from support.loopback import DROP, READER
from support.runs import edit_json, rewrite

from hf_quant_plugin import HfQuantError, evaluate, quantize, quantize_and_push
from hf_quant_plugin.checkpoint.report import Report

pytestmark = pytest.mark.slow

from_pretrained = tf.AutoModelForCausalLM.from_pretrained
ROUTES = ["command", "folder", "gguf", "streamed", "memory", "method", "saving"]
NORM = "model.norm.weight"


def quantized(model):
    quantize(model, NEAREST, group_size=32, progress=False)
    return model


@pytest.fixture
def push(cli, tmp_path, capsys):
    """Quantizes a source and pushes it to team/small by one route. Returns what was printed, or raises."""

    def command(*words):
        result = cli(*words)
        if result.status:
            raise HfQuantError(result.error)
        return result.err

    def push(route, source, **options):
        flags = ["--overwrite"] if options.get("overwrite") else []
        flags += {None: [], True: ["--private"], False: ["--public"]}[options.get("private")]
        out = tmp_path / "out"
        if route == "command":
            return command("quantize", source, "-r", NEAREST, "--push", "team/small", "-q", *flags)
        if route in ("folder", "gguf"):
            quantized(from_pretrained(source)).save_pretrained(out)
            return command("push", out, "team/small", "-q", *flags, *(["--gguf"] if route == "gguf" else []))
        if route in ("streamed", "memory"):
            model = source if route == "streamed" else from_pretrained(source)
            quantize_and_push(model, "team/small", NEAREST, progress=False, **options)
        elif route == "method":
            quantized(from_pretrained(source)).push_to_hub("team/small", **options)
        else:
            quantized(from_pretrained(source)).save_pretrained(out, push_to_hub=True, repo_id="team/small", **options)
        return capsys.readouterr().err

    return push


@pytest.fixture
def no_calibration(monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.make.calibration.runner.run", lambda *_: pytest.fail("calibration started"))


def save_adapter(folder, base):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(from_pretrained(base), config).save_pretrained(folder)
    return folder


def edit_on_hub(hub, files):
    hub.repos["team/small"].commit("main", hub.files("team/small") | files, "Edit")


def retry_command(error):
    return shlex.split(str(error).partition("To retry: hf-quant ")[2])


# Visibility


@pytest.mark.parametrize("route", ROUTES)
def test_a_private_model_goes_to_a_private_repository(hub, base, push, route):
    hub.add("team/secret", base, private=True)
    assert "team/small is private, since the model comes from team/secret" in push(route, "team/secret")
    assert hub.repos["team/small"].private


@pytest.mark.parametrize("route", ["command", "method"])
def test_a_private_model_goes_to_a_public_repository_only_if_the_user_says_so(hub, base, push, route):
    hub.add("team/secret", base, private=True)
    hub.add("team/small")
    with pytest.raises(HfQuantError, match="--public"):
        push(route, "team/secret")
    assert list(hub.files("team/small")) == [".gitattributes"]
    assert "team/small is public" in push(route, "team/secret", private=False)


@pytest.mark.parametrize("route", ["command", "streamed", "memory"])
def test_conflicts_are_refused_before_calibration(hub, base, push, route, no_calibration):
    hub.add("team/secret", base, private=True)
    hub.add("team/small", base)
    with pytest.raises(HfQuantError, match="--public"):
        push(route, "team/secret")
    with pytest.raises(HfQuantError, match="--overwrite"):
        push(route, base)


def test_the_visibility_is_said_before_calibration(hub, base, capsys, no_calibration):
    hub.add("team/base", base)
    with pytest.raises(pytest.fail.Exception):
        quantize_and_push("team/base", "team/small", NEAREST)
    assert "team/small is public" in capsys.readouterr().err


@pytest.mark.parametrize("private", ["team/base", "team/adapter"])
def test_a_private_adapter_or_a_private_base_of_one_is_enough(hub, base, push, tmp_path, private):
    hub.add("team/base", base)
    hub.add("team/adapter", save_adapter(tmp_path / "adapter", "team/base"))
    hub.repos[private].private = True
    push("command", "team/adapter")
    assert hub.repos["team/small"].private


@pytest.mark.filterwarnings("ignore:The model goes unchecked")
@pytest.mark.parametrize("way", ["changed weights", "merged adapter", "cache folder", "converted", "no report", "gone"])
def test_a_folder_remembers_that_it_comes_from_a_private_repository(hub, base, packed, cli, tmp_path, way):
    out = tmp_path / "out"
    hub.add("team/secret", base, private=True)
    if way == "changed weights":
        model = from_pretrained("team/secret")
        model.model.norm.weight.data += 0.01
        quantized(model).save_pretrained(out)
    elif way == "merged adapter":
        hub.add("team/secret", save_adapter(tmp_path / "adapter", base), private=True)
        quantized(
            peft.PeftModel.from_pretrained(from_pretrained(base), "team/secret").merge_and_unload()
        ).save_pretrained(out)
    elif way == "cache folder":
        cli("quantize", snapshot_download("team/secret"), "-r", NEAREST, "-o", out)
    elif way == "gone":
        cli("quantize", "team/secret", "-r", NEAREST, "-o", out, "--eval")
        del hub.repos["team/secret"]
    else:
        for name in ("hf_quant_report.json", "recipe.yaml", "README.md"):
            (packed / name).unlink()
        hub.add("team/secret", packed, private=True)
        if way == "converted":
            cli("convert", "team/secret", "--packed", "-o", out)
        else:
            from_pretrained("team/secret").save_pretrained(out)
    result = cli("push", out, "team/small")
    assert result.status == 0, result.err
    assert hub.repos["team/small"].private


def test_a_repository_that_turns_public_during_the_run_gets_nothing(hub, base, push):
    hub.add("team/secret", base, private=True)
    hub.fail("/preupload/", lambda: setattr(hub.repos["team/small"], "private", False), times=1)
    with pytest.raises(HfQuantError, match="is public"):
        push("streamed", "team/secret")
    assert list(hub.files("team/small")) == [".gitattributes"]


# Local names


def test_the_names_that_an_earlier_release_recorded_are_not_pushed(hub, base, data, cli, tmp_path):
    out = tmp_path / "out"
    report = cli("quantize", base, "-o", out, "-d", data, "--num-samples", 2, "--eval", "--json").json
    assert not any(b"rows.jsonl" in content for content in read_folder(out).values())
    assert "calibration did not see" in evaluate(out, dataset=data, progress=False).text

    notes = ["rows.jsonl is not UTF-8.", "The source, my-folder, was already quantized (gptq)."]
    quality = report["quality"] | {"text": "the file held-out.txt"}
    edit_json(out / "hf_quant_report.json", data=report["data"], notes=notes, quality=quality)
    assert cli("push", out, "team/small").status == 0
    everything = b"".join(hub.files("team/small").values())
    assert [name for name in (b"rows.jsonl", b"my-folder", b"held-out") if name in everything] == []


# What a push replaces


@pytest.mark.parametrize("route", ["folder", "streamed", "saving"])
def test_others_weights_are_replaced_only_with_overwrite(hub, base, push, route):
    hub.add("team/small", read_folder(base) | {"chat_template.jinja": b"of the other model"})
    before = hub.files("team/small")
    with pytest.raises(HfQuantError, match=r"model\.safetensors.*--overwrite"):
        push(route, base)
    assert hub.files("team/small") == before
    push(route, base, overwrite=True)
    assert "model.layers.0.mlp.up_proj.weight_packed" in load(hub.files("team/small")["model.safetensors"])
    assert hub.files("team/small")["chat_template.jinja"] == (base / "chat_template.jinja").read_bytes()


def test_our_own_model_is_replaced_with_a_word_unless_its_weights_were_changed(hub, base, push):
    quantize_and_push(base, "team/small", NEAREST, max_shard_size="30KB", progress=False)
    ours = hub.files("team/small")
    edit_on_hub(hub, {max(name for name in ours if name.endswith(".safetensors")): b"trained further"})
    with pytest.raises(HfQuantError, match="--overwrite"):
        push("command", base)

    edit_on_hub(hub, ours | {"onnx/model.onnx": b"an export"})
    assert "replaces the model that hf-quant pushed there before" in push("command", base)
    assert hub.files("team/small")["onnx/model.onnx"] == b"an export"


@pytest.mark.parametrize("route", ["command", "gguf"])
def test_an_edited_card_is_replaced_only_with_overwrite(hub, base, push, route):
    push(route, base)
    card = hub.files("team/small")["README.md"].replace(b"## Use", b"Not for medical use.\n\n## Use")
    edit_on_hub(hub, {"README.md": card})
    assert "stays as it is" in push(route, base)
    assert hub.files("team/small")["README.md"] == card
    push(route, base, overwrite=True)
    assert b"medical" not in hub.files("team/small")["README.md"]


def test_pushing_a_tokenizer_is_no_edit_of_the_card(hub, base, push):
    for _ in ("before the model", "after it"):
        byte_tokenizer().push_to_hub("team/small")
        assert "The card of" not in push("command", base)


def test_the_base_of_an_adapter_is_not_replaced_even_with_overwrite(hub, base, push, tmp_path):
    hub.add("team/small", base)
    with pytest.raises(HfQuantError, match="is the base model"):
        push("command", save_adapter(tmp_path / "adapter", "team/small"), overwrite=True)


@pytest.mark.parametrize("option", ["--base-model", "--recipe", "--dataset", "--eval-dataset"])
def test_overwrite_spares_every_input(base, packed, data, cli, tmp_path, option):
    source = save_adapter(tmp_path / "adapter", base) if option == "--base-model" else base
    value = {"--base-model": packed, "--recipe": packed / "recipe.yaml"}.get(option) or shutil.copy(data, packed)
    before = read_folder(packed)
    assert "never overwritten" in cli("quantize", source, option, value, "-o", packed, "--overwrite").error
    assert read_folder(packed) == before


@pytest.mark.parametrize("command", ["quantize", "convert"])
def test_overwrite_keeps_the_users_files(base, packed, cli, tmp_path, command):
    out = shutil.copytree(packed, tmp_path / "out")
    mine = {"README.md": b"My card", "LICENSE": b"My terms", "notes.txt": b"Mine"}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    words = ["quantize", base, "-r", NEAREST] if command == "quantize" else ["convert", packed]
    assert cli(*words, "-o", out, "--overwrite").status == 0
    assert read_folder(out).items() >= mine.items()


# Failures


@pytest.mark.parametrize(
    "mistake",
    [
        {"repo_id": "other/small"},
        {"repo_id": "../my model"},
        {"token": READER},
        {"token": False},
        {"privat": True},
        {"max_kl": -1},
        {"max_shard_size": "big"},
        {"visibility": "secret"},
    ],
    ids=str,
)
def test_a_refused_push_to_hub_leaves_the_model_and_the_command(packed, mistake):
    with pytest.raises(HfQuantError) as caught:
        from_pretrained(packed).push_to_hub(**{"repo_id": "team/small", **mistake})
    _, folder, *_ = retry_command(caught.value)
    assert Path(folder, "model.safetensors").read_bytes() == (packed / "model.safetensors").read_bytes()


def test_a_bad_shard_size_in_save_pretrained_leaves_the_model_and_the_command(hub, packed, cli, tmp_path):
    with pytest.raises(HfQuantError, match="'big' is not a size") as caught:
        from_pretrained(packed).save_pretrained(tmp_path / "small", push_to_hub=True, max_shard_size="big")
    assert not hub.repos
    assert cli(*retry_command(caught.value)).status == 0
    assert hub.files("team/small")["model.safetensors"] == (packed / "model.safetensors").read_bytes()
    assert (tmp_path / "small/model.safetensors").is_file()


@pytest.mark.parametrize("route", ["method", "streamed", "gguf"])
def test_the_command_that_finishes_a_push_removes_the_folder_from_the_cache(hub, base, packed, cli, route):
    hub.fail("/commit/", 403, times=2)
    with pytest.raises(HfQuantError) as caught:
        if route == "method":
            from_pretrained(packed).push_to_hub("team/small")
        else:
            runtime = "llama.cpp" if route == "gguf" else None
            quantize_and_push(base, "team/small", method="rtn", runtime=runtime, progress=False)
    command = retry_command(caught.value)
    assert "403" in cli(*command).error
    assert cli(*command, "--json").json["output"] is None
    assert ("small-Q4_0.gguf" if route == "gguf" else "model.safetensors") in hub.files("team/small")
    assert list(Path(command[1]).parent.iterdir()) == []


def test_a_checkpoint_in_the_cache_stays_if_only_a_gguf_file_of_it_is_pushed(hub, packed, cli):
    with pytest.raises(HfQuantError) as caught:
        from_pretrained(packed).push_to_hub("other/small")
    folder = Path(retry_command(caught.value)[1])
    assert cli("push", folder, "team/small-GGUF", "--gguf").status == 0
    assert (folder / "model.safetensors").is_file()


@pytest.mark.filterwarnings("ignore:The Hub cannot be reached")
@pytest.mark.parametrize("fault", [500, DROP])
def test_a_hub_that_fails_after_calibration_costs_no_model(hub, base, cli, monkeypatch, fault):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.add("team/base", base, private=True)
    model = quantized(from_pretrained("team/base"))
    hub.fail("/", fault)
    with pytest.raises(HfQuantError) as caught:
        model.push_to_hub("team/small")
    hub.faults.clear()
    assert cli(*retry_command(caught.value)).status == 0
    assert hub.files("team/small").keys() >= {"model.safetensors", "tokenizer.json", "LICENSE"}
    assert hub.repos["team/small"].private


def test_any_error_while_measuring_leaves_the_model_and_the_command(hub, packed, cli, monkeypatch):
    def fail(*_):
        raise MemoryError("no room")

    with monkeypatch.context() as patch, pytest.raises(HfQuantError, match="no room") as caught:
        patch.setattr("hf_quant_plugin.make.workflows.finishing.measure", fail)
        from_pretrained(packed).push_to_hub("team/small")
    assert cli(*retry_command(caught.value)).status == 0


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_second_refused_model_does_not_replace_the_first(hub, base, in_memory):
    hub.fail("/commit/", 403)
    folders = set()
    for group_size in (32, 64):
        with pytest.raises(HfQuantError) as caught:
            quantize_and_push(
                from_pretrained(base) if in_memory else base, "team/small", NEAREST, group_size=group_size
            )
        folders.add(retry_command(caught.value)[1])
    assert {Report.load(folder).group_size for folder in folders} == {32, 64}


@pytest.mark.parametrize("has_output", [False, True])
def test_after_a_failed_upload_the_same_run_only_pushes(hub, base, tmp_path, monkeypatch, has_output):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    options = {"output": tmp_path / "out" if has_output else None, "progress": False}
    hub.fail("/commit/", 500, times=3)
    with pytest.raises(HfQuantError, match="500"):
        quantize_and_push(base, "team/small", NEAREST, **options)
    monkeypatch.setattr("hf_quant_plugin.make.calibration.runner.run", lambda *_: pytest.fail("quantized again"))
    quantize_and_push(base, "team/small", NEAREST, **options)
    assert "model.safetensors" in hub.files("team/small")
    assert not list(tmp_path.rglob(".hf_quant_pending.json"))


@pytest.mark.filterwarnings("ignore:The model goes unchecked")
@pytest.mark.parametrize("variant", [None, "small"])
def test_save_pretrained_pushes_the_state_that_it_was_given(hub, packed, tmp_path, variant):
    model = from_pretrained(packed)
    state = model.state_dict() | {NORM: torch.full([64], 2.0)}
    model.save_pretrained(tmp_path / "out", state_dict=state, variant=variant, push_to_hub=True, repo_id="team/small")
    (saved,) = (tmp_path / "out").glob("*.safetensors")
    assert torch.equal(load_file(saved)[NORM], state[NORM])
    assert torch.equal(load(hub.files("team/small")["model.safetensors"])[NORM], state[NORM])


# What the user and the card are told


def test_a_ruined_language_model_fails_eval_on_both_commands(base, cli, tmp_path):
    rewrite(base, lambda tensors: tensors | {NORM: tensors[NORM] * 50})
    options = ("-r", "W2A16", "--method", "rtn", "-o", tmp_path / "out")
    assert "above the limit of 1" in cli("quantize", base, *options, "--eval").error
    assert "above the limit of 1" in cli("eval", tmp_path / "out").error
    assert cli("eval", tmp_path / "out", "--max-kl", "inf").status == 0


@pytest.mark.parametrize(
    ("on_hub", "lineage"), [(False, ("team/base", "finetune")), (True, ("team/lora", "quantized"))]
)
def test_a_merged_adapter_is_no_quantization_of_the_untuned_model(hub, base, push, tmp_path, on_hub, lineage):
    hub.add("team/base", base)
    hub.add("team/lora", adapter := save_adapter(tmp_path / "adapter", "team/base"))
    push("command", "team/lora" if on_hub else adapter)
    card = ModelCard(hub.files("team/small")["README.md"].decode())
    assert (card.data.base_model, card.data.base_model_relation) == lineage
    assert [tag for tag in card.data.tags if tag == "lora" or tag.startswith("base_model")] == []
    assert "KL from the merged model" in card.text


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_a_run_that_folds_names_the_command_for_adapters(base, data, cli, tmp_path, as_json):
    result = cli(
        "quantize",
        base,
        "-r",
        "SmoothQuantModifier: {}",
        "-d",
        data,
        "--num-samples",
        1,
        "-o",
        tmp_path / "out",
        "-q",
        *as_json,
    )
    assert "hf-quant convert ADAPTER --base-model FOLDED --output DIR" in result.out + result.err


def test_a_dry_run_needs_only_the_config(base, cli):
    command = ("quantize", base, "--method", "rtn", "--dry-run", "--json")
    whole = cli(*command).json
    for path in base.iterdir():
        if path.name != "config.json":
            path.unlink()
    plan = cli(*command).json
    assert plan["layers"] == whole["layers"]
    assert plan["estimate"]["output_bytes"] == whole["estimate"]["output_bytes"]
    assert "has no weights" in cli("quantize", base, "-o", base.with_name("out")).error


def test_the_card_says_how_to_install_the_plugin(packed):
    assert "pip install ./hf-quant-plugin" in (packed / "README.md").read_text()
