"""Every route from a source to a folder or a repository writes the same files, and takes them from the right place."""

import json
import pickle

import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard
from safetensors.torch import load, load_file
from support import models
from support.hub import FIXTURES, NEAREST, byte_tokenizer, read_folder, save_base
from support.loopback import WRITER
from support.runs import rewrite

from hf_quant_plugin import FallbackWarning, HfQuantConfig, HfQuantError, evaluate, quantize, quantize_and_push
from hf_quant_plugin.loading.model_state import ModelState

pytestmark = pytest.mark.slow

from_pretrained = tf.AutoModelForCausalLM.from_pretrained
NORM, MTP = "model.norm.weight", "mtp.fc.weight"


def quantized(model):
    quantize(model, NEAREST, progress=False)
    return model


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def report_in(folder):
    return json.loads((folder / "hf_quant_report.json").read_text())


@pytest.mark.parametrize("recipe", ["W4A16", "SmoothQuantModifier: {}"])
def test_all_routes_write_the_same_files(hub, tmp_path, data, cli, recipe):
    base = save_base(tmp_path / "base", models.tiny("byte_llama").bfloat16())
    wide = 1 + torch.rand(64, generator=torch.Generator().manual_seed(0)) / 1000
    rewrite(base, lambda tensors: tensors | {NORM: wide, MTP: torch.ones(3, 4)})
    config = json.loads((base / "config.json").read_text())
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    (base / "config.json").write_text(json.dumps(config))
    (base / "preprocessor_config.json").write_text('{"size": 3}')
    hub.add("team/base", base)

    options = {"dataset": data, "num_samples": 1}
    model = from_pretrained("team/base", quantization_config=HfQuantConfig(recipe=recipe, **options))
    model.save_pretrained(tmp_path / "saved")
    model.push_to_hub("team/method")
    quantize_and_push("team/base", "team/streamed", recipe, **options)
    quantize_and_push(from_pretrained("team/base"), "team/memory", recipe, **options)
    command = ["quantize", "team/base", "-r", recipe, "-d", data, "--num-samples", 1]
    assert cli(*command, "-o", tmp_path / "command").status == 0
    assert cli("push", tmp_path / "saved", "team/folder").status == 0
    folders = ["saved", "command"]
    if recipe == "W4A16":
        assert cli("convert", tmp_path / "command", "--packed", "-o", tmp_path / "converted").status == 0
        from_pretrained("team/streamed").save_pretrained(tmp_path / "reloaded")
        folders += ["converted", "reloaded"]

    routes = {name: read_folder(tmp_path / name) for name in folders}
    routes |= {name: hub.files(f"team/{name}") for name in ("method", "streamed", "memory", "folder")}
    expected = routes["command"]
    for route, files in routes.items():
        assert files.keys() - {".gitattributes", "hf_quant_conversion.json"} == expected.keys(), route
        # The card has the repository's name and the report has the time, and a push adds the quality to both.
        # A model that was loaded from a quantized repository is also made from that.
        differing = {name for name in expected if files[name] != expected[name]}
        assert differing <= {"README.md", "hf_quant_report.json"}, route
        reports = [
            json.loads(each["hf_quant_report.json"]) | {"seconds": 0, "quality": None, "made_from": []}
            for each in (files, expected)
        ]
        assert reports[0] == reports[1], route

    written = json.loads(expected["config.json"])
    assert written == config | {key: written[key] for key in written.keys() & {"quantization_config"}}
    tensors = load(expected["model.safetensors"])
    assert torch.equal(tensors[NORM], wide)
    assert MTP in tensors
    assert "preprocessor_config.json" in expected


@pytest.fixture
def branches(hub, base, tmp_path):
    """main, a branch and a subfolder, each with weights and a chat template of its own."""
    hub.add("team/base", base)
    repo = hub.repos["team/base"]
    repo.refs["v2"] = repo.at().sha
    files = {}
    for seed, name in enumerate(["v2", "inner"], 1):
        tokenizer_with(name).save_pretrained(save_base(tmp_path / name, models.tiny("byte_llama", seed=seed)))
        files[name] = read_folder(tmp_path / name)
    repo.commit("v2", files["v2"], "Retrain")
    repo.commit("main", repo.at().files | {f"inner/{name}": data for name, data in files["inner"].items()}, "Add one")
    from_pretrained("team/base")
    return repo


@pytest.mark.parametrize(
    "where", [{"revision": "v2"}, {"subfolder": "inner"}, {"revision": "v2", "cache_dir": "cache"}]
)
def test_files_and_base_come_from_where_the_model_was_loaded(branches, tmp_path, monkeypatch, where):
    monkeypatch.chdir(tmp_path)
    model = from_pretrained("team/base", **where)
    branches.commit(
        "v2", read_folder(save_base(tmp_path / "later", models.tiny("byte_llama", seed=9))), "The branch moves on"
    )
    quantized(model).save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == next(iter(where.values()))
    kl = evaluate(model, num_samples=1).kl
    assert kl < 0.1
    assert evaluate(tmp_path / "out", num_samples=1).kl == pytest.approx(kl, rel=1e-3)


def test_a_model_loaded_before_the_import_is_recognised_by_its_weights(branches, tmp_path):
    model = from_pretrained("team/base", revision="v2")
    ModelState(model).origin = None
    quantized(model).save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/chat_template.jinja").read_text() == "v2"
    assert report_in(tmp_path / "out")["base_revision"] == branches.refs["v2"]


def test_a_dense_model_pickles_without_the_plugin_or_the_token(hub, base):
    hub.add("team/base", base)
    pickled = pickle.dumps(from_pretrained("team/base", token=WRITER))
    assert b"hf_quant_plugin" not in pickled
    assert WRITER.encode() not in pickled


def nudge(model):
    model.model.norm.weight.data[3] += 0.01  # through `data`, as PEFT merges: no version counter sees it


def drop_a_block(model):
    del model.model.layers[1]
    model.config.num_hidden_layers = 1


def add_tokens(model):
    model.resize_token_embeddings(260, mean_resizing=False)


@pytest.mark.parametrize(
    ("change", "when"),
    [(nudge, "before"), (drop_a_block, "before"), (add_tokens, "before"), (nudge, "after"), (nudge, "after reloading")],
)
def test_changed_weights_are_neither_credited_nor_measured(hub, base, tmp_path, change, when):
    hub.add("team/base", base)
    model = from_pretrained("team/base")
    if when != "before":
        quantized(model)
    if when == "after reloading":
        model.push_to_hub("team/first")
        model = from_pretrained("team/first")
    change(model)
    if when == "before":
        quantized(model)
    model.save_pretrained(tmp_path / "out")
    assert report_in(tmp_path / "out")["base_model"] is None
    for checkpoint in (model, tmp_path / "out"):
        with pytest.warns(FallbackWarning, match="changed after loading"):
            assert evaluate(checkpoint, num_samples=1, progress=False).kl is None


def test_a_push_of_changed_weights_names_no_base_but_keeps_its_licence(hub, base, tmp_path, cli):
    hub.add("team/base", base)
    nudge(model := from_pretrained("team/base"))
    quantized(model).save_pretrained(tmp_path / "out")
    with pytest.warns(FallbackWarning, match="unchecked"):
        model.push_to_hub("team/method")
    assert cli("push", tmp_path / "out", "team/folder").status == 0
    for files in map(hub.files, ("team/method", "team/folder")):
        card, report = ModelCard(files["README.md"].decode()), json.loads(files["hf_quant_report.json"])
        assert card.data.base_model is None
        assert report["base_model"] is None
        assert report["quality"]["kl"] is None
        assert card.data.license_name == "tiny-licence"
        assert "tokenizer.json" in files


@pytest.mark.parametrize("use", ["cast before", "cast after", "a text model alone", "dequantized"])
def test_a_cast_or_another_head_is_no_change(base, use):
    model = {
        "cast before": lambda: quantized(from_pretrained(base, dtype=torch.bfloat16).float()),
        "cast after": lambda: quantized(from_pretrained(base)).half(),
        "a text model alone": lambda: tf.AutoModel.from_pretrained(base),
        "dequantized": lambda: quantized(from_pretrained(base)).dequantize(),
    }[use]()
    if use == "a text model alone":
        assert not quantize(model, "QuantizationModifier: {scheme: W4A16}", progress=False).weights_changed
    else:
        assert 0 < evaluate(model, num_samples=1, progress=False).kl < 0.1


def test_a_base_folder_that_was_overwritten_is_no_longer_the_base(base, packed):
    models.tiny("byte_llama", seed=1).save_pretrained(base)
    with pytest.warns(FallbackWarning, match="base model is unknown"):
        assert evaluate(packed, progress=False).kl is None


def test_saving_into_the_source_folder(base):
    rewrite(base, lambda tensors: tensors | {MTP: torch.ones(3, 4)})
    ids = torch.arange(9)[None]
    model = quantized(from_pretrained(base))
    for size in ("5GB", "30KB", "5GB"):
        expected = model(ids).logits
        model.save_pretrained(base, max_shard_size=size)
        assert torch.equal(model(ids).logits, expected)
        model = from_pretrained(base)
        assert torch.equal(model(ids).logits, expected)
    assert [path.name for path in base.glob("*model*")] == ["model.safetensors"]
    assert MTP in load_file(base / "model.safetensors")
    assert (base / "README.md").read_text().endswith("# Tiny\n")


def test_changes_to_the_config_are_saved_and_the_rest_keeps_its_spelling(base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (base / "config.json").write_text(json.dumps(config))
    model = quantized(from_pretrained(base, max_position_embeddings=80, dtype=torch.float16))
    model.save_pretrained(tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written == config | {
        "max_position_embeddings": 80,
        "dtype": "float16",
        "quantization_config": written["quantization_config"],
    }

    model.config.rope_parameters["rope_theta"] = 5.0
    model.save_pretrained(tmp_path / "out")
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["rope_parameters"]["rope_theta"] == 5.0
    assert "rope_theta" not in written


def test_a_folder_loses_the_earlier_models_files_but_not_the_users(base, tmp_path, cli):
    other = save_base(tmp_path / "other", models.tiny("byte_llama", seed=1))
    tokenizer_with("other").save_pretrained(other)
    out, template = tmp_path / "out", tmp_path / "out/chat_template.jinja"
    saves = [
        lambda source: quantized(from_pretrained(source)).save_pretrained(out),
        lambda source: cli("quantize", source, "-o", out, "-r", NEAREST, "--overwrite"),
    ]
    for save in saves:
        save(base)
        save(other)
        assert template.read_text() == "other"
    template.write_text("edited")
    for save in saves:
        save(base)
        assert template.read_text() == "edited"
        assert (out / "tokenizer.json").exists()

    # A checkpoint of another tool has no report, and must not inherit one.
    for name in ("hf_quant_report.json", "recipe.yaml"):
        (tmp_path / "out" / name).rename(tmp_path / name)
    foreign = from_pretrained(out)
    quantized(from_pretrained(base)).save_pretrained(tmp_path / "second")
    foreign.save_pretrained(tmp_path / "second")
    assert not {"hf_quant_report.json", "recipe.yaml", "README.md"} & read_folder(tmp_path / "second").keys()


@pytest.mark.parametrize("way", ["method", "folder"])
def test_a_push_keeps_the_users_tokenizer_and_replaces_its_own(hub, base, packed, tmp_path, cli, way):
    other = save_base(tmp_path / "other", models.tiny("byte_llama", seed=1))
    tokenizer_with("other").save_pretrained(other)
    push = {
        "method": lambda: from_pretrained(packed).push_to_hub("team/small"),
        "folder": lambda: cli("push", packed, "team/small"),
    }[way]
    quantize_and_push(other, "team/small", NEAREST)
    push()
    assert hub.files("team/small")["chat_template.jinja"] == (base / "chat_template.jinja").read_bytes()

    theirs = {"chat_template.jinja": b"edited", "added_tokens.json": b"{}", "preprocessor_config.json": b"{}"}
    hub.repos["team/small"].commit("main", hub.files("team/small") | theirs, "My tokenizer")
    for _ in range(2):
        push()
        assert hub.files("team/small").items() >= theirs.items()


def test_a_tokenizer_that_the_user_saved_in_the_folder_is_pushed(hub, packed, cli):
    hub.add("team/small", {"tokenizer_config.json": b"{}", "vocab.txt": b"earlier"})
    tokenizer_with("mine").save_pretrained(packed)
    assert cli("push", packed, "team/small").status == 0
    assert hub.files("team/small")["chat_template.jinja"] == b"mine"
    assert "vocab.txt" not in hub.files("team/small")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_folder_of_an_earlier_release_is_pushed_with_its_weights_as_they_are(hub, cli, release):
    folder, dense = (FIXTURES / "releases" / release / name for name in ("preset_w4a16", "dense"))
    result = cli("push", folder, "team/small", "--base-model", dense)
    assert result.status == 0, result.err
    assert hub.files("team/small")["model.safetensors"] == (folder / "model.safetensors").read_bytes()


def test_save_pretrained_takes_the_arguments_of_create_repo(hub, packed, tmp_path):
    model, push = from_pretrained(packed), {"push_to_hub": True, "repo_id": "team/small"}
    with pytest.raises(HfQuantError, match=r"no option 'privat'\. Did you mean 'private'"):
        model.save_pretrained(tmp_path / "out", **push, privat=True)
    assert not hub.repos
    model.save_pretrained(tmp_path / "out", **push, visibility="private", region="eu", resource_group_id="abc")
    assert hub.repos["team/small"].private
    assert "config.json" in hub.files("team/small")
    hub.add("team/open")
    with pytest.raises(HfQuantError, match="is public"):
        model.push_to_hub("team/open", visibility="private")
