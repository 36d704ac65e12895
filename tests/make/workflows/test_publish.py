"""From a model to a repository on the loopback Hub, and back by name."""

import json
import re
import shlex
import shutil
import sys
import time

import pytest
import torch
import transformers as tf
import yaml
from huggingface_hub import ModelCard, snapshot_download
from safetensors.torch import load
from support import models
from support.hub import NEAREST, WORDS, read_folder, save_base
from support.loopback import READER, WRITER
from support.runs import edit_json, rewrite
from support.stock import stock_logits

from hf_quant_plugin import FallbackWarning, HfQuantConfig, HfQuantError, quantize, quantize_and_push
from hf_quant_plugin.formats.compressed_tensors import STOCK_REFUSAL_KEY
from hf_quant_plugin.make.workflows.hub.failures import PushError
from hf_quant_plugin.nn.linear import PackedLinear

pytestmark = pytest.mark.slow

IDS = torch.arange(1, 41)[None]
COMPLETE = {
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    *("LICENSE", "README.md", "layer_error.png", "recipe.yaml", "hf_quant_report.json"),
}
MTP = {"mtp.fc.weight": torch.arange(12.0).reshape(3, 4), "mtp.norm.weight": torch.ones(4)}
REMOTE_CODE = {
    "configuration_odd.py": "from transformers import LlamaConfig\n"
    "class OddConfig(LlamaConfig):\n    model_type = 'odd'\n",
    "helpers.py": "from transformers import LlamaForCausalLM as Parent\n",
    "odd.py": "from .configuration_odd import OddConfig\nfrom .helpers import Parent\n"
    "class OddModel(Parent):\n    config_class = OddConfig\n",
}


def from_folder(base, repo_id="team/small", **options):
    return quantize_and_push(base, repo_id, NEAREST, progress=False, **options)


def from_memory(base, repo_id="team/small", trust_remote_code=False, **options):
    model = tf.AutoModelForCausalLM.from_pretrained(base, trust_remote_code=trust_remote_code)
    return quantize_and_push(model, repo_id, NEAREST, progress=False, **options)


def by_method(base, repo_id="team/small", trust_remote_code=False, **options):
    config = HfQuantConfig(recipe=NEAREST)
    model = tf.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, trust_remote_code=trust_remote_code
    )
    return model.push_to_hub(repo_id, **options)


@pytest.fixture(params=["folder", "memory", "method", "saved"])
def push(request, cli, tmp_path):
    """Each of the four ways to publish."""

    def after_saving(base, repo_id="team/small", trust_remote_code=False):
        model = tf.AutoModelForCausalLM.from_pretrained(base, trust_remote_code=trust_remote_code)
        quantize(model, NEAREST, progress=False)
        model.save_pretrained(tmp_path / "saved")
        before = read_folder(tmp_path / "saved")
        result = cli("push", tmp_path / "saved", repo_id, *["--trust-remote-code"] * trust_remote_code)
        assert result.status == 0, result.err
        assert read_folder(tmp_path / "saved") == before

    return {"folder": from_folder, "memory": from_memory, "method": by_method, "saved": after_saving}[request.param]


def ruin(tensors):
    tensors["model.norm.weight"] *= -5


def tensors_of(files):
    return {k: v for name, data in files.items() if name.endswith(".safetensors") for k, v in load(data).items()}


def test_a_hub_model_becomes_a_repository_that_loads_with_and_without_the_plugin(hub, base, data, tmp_path, real_plot):
    hub.add("team/base", base)
    options = {"dataset": data, "num_samples": 8, "max_length": 64, "max_shard_size": "60KB", "progress": False}
    published = quantize_and_push("team/base", "small", output=tmp_path / "out", **options)
    files = hub.files("team/small")
    assert published.repo_id == "team/small"
    assert len(hub.repos["team/small"].commits) == 2
    assert files == read_folder(tmp_path / "out") | {".gitattributes": b""}
    assert files.keys() >= COMPLETE | {"model.safetensors.index.json"}
    assert "lm_head.weight" not in tensors_of(files)
    assert files["layer_error.png"].startswith(b"\x89PNG")

    report = json.loads(files["hf_quant_report.json"])
    assert (report["base_model"], report["base_revision"]) == ("team/base", hub.repos["team/base"].at().sha)
    assert report["quality"]["text"] == "a local file that calibration did not see"
    assert 0 < report["quality"]["kl"] < 0.1
    for content in files.values():
        assert not any(secret.encode() in content for secret in (str(tmp_path), "rows.jsonl", WRITER, *WORDS))
    card = ModelCard.load("team/small").data
    assert (card.base_model, card.base_model_relation, card.license_name) == ("team/base", "quantized", "tiny-licence")

    model = tf.AutoModelForCausalLM.from_pretrained(
        "team/small", quantization_config=HfQuantConfig(backend="reference")
    )
    assert isinstance(model.model.layers[0].mlp.up_proj, PackedLinear)
    (stock,) = stock_logits([snapshot_download("team/small")], IDS)
    torch.testing.assert_close(stock, model(IDS).logits, atol=1e-4, rtol=0)


def test_every_way_gives_a_complete_repository_with_nothing_private(hub, base, push, tmp_path):
    rewrite(base, lambda tensors: tensors.update(MTP))
    edit_json(base / "tokenizer_config.json", name_or_path=str(base), tokenizer_file=str(base / "tokenizer.json"))
    (base / "preprocessor_config.json").write_text('{"size": 3}')
    for name in ("train.py", "rows.jsonl", "training_args.bin", ".env"):
        (base / name).write_text("private")
    before = read_folder(base)
    push(base)
    files = hub.files("team/small")
    others = {name for name in files if not name.startswith("model")}
    assert others == COMPLETE | {"preprocessor_config.json", ".gitattributes"}
    assert not any(str(tmp_path).encode() in content for content in files.values())
    assert all(torch.equal(tensors_of(files)[name], tensor) for name, tensor in MTP.items())
    assert "mtp.fc" in json.loads(files["config.json"])["quantization_config"]["ignore"]
    assert json.loads(files["hf_quant_report.json"])["quality"]["kl"] > 0
    card = ModelCard(files["README.md"].decode()).data
    assert (card.base_model, card.license, card.pipeline_tag) == (None, "other", "text-generation")
    assert read_folder(base) == before
    assert not list((tmp_path / "hf-home").rglob("*.safetensors"))


def test_remote_code_comes_along_with_what_it_imports(hub, base, push, tmp_path, monkeypatch):
    monkeypatch.setattr(tf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
    for name, code in REMOTE_CODE.items():
        (base / name).write_text(code)
    classes = {"AutoConfig": "configuration_odd.OddConfig", "AutoModelForCausalLM": "odd.OddModel"}
    edit_json(base / "config.json", model_type="odd", architectures=["OddModel"], auto_map=classes)
    push(base, trust_remote_code=True)
    assert hub.files("team/small").keys() >= REMOTE_CODE.keys()
    snippet = re.search("```python\n(.*?)```", hub.files("team/small")["README.md"].decode(), re.DOTALL)[1]
    exec(snippet.replace("=64", "=2"), scope := {})
    assert type(scope["model"]).__name__ == "OddModel"


@pytest.mark.parametrize("way", [from_folder, from_memory])
def test_access_and_inputs_are_checked_before_calibration(hub, base, way, monkeypatch, tmp_path):
    monkeypatch.setattr("hf_quant_plugin.make.calibration.runner.run", lambda *_: pytest.fail("calibration started"))
    with pytest.raises(PushError, match="403"):
        way(base, token=READER)
    with pytest.raises(HfQuantError, match=r"missing\.jsonl"):
        way(base, eval_dataset="missing.jsonl")
    with pytest.raises(HfQuantError, match="source"):
        way(base, output=base)
    with pytest.raises(HfQuantError, match="max_kl"):
        way(base, max_kl=float("nan"))
    with pytest.raises(HfQuantError, match="48"):
        way(base, group_size=48)
    assert not hub.repos


@pytest.mark.parametrize("way", [from_folder, by_method])
def test_a_model_past_the_limit_stays_on_disk_until_the_user_insists(hub, base, cli, way):
    with pytest.raises(PushError, match="above the limit of 1e-06") as caught:
        way(base, max_kl=1e-6)
    assert list(hub.files("team/small")) == [".gitattributes"]
    _, *command = shlex.split(str(caught.value).partition("anyway: ")[2])
    assert "above the limit" in cli(*command[:-1], "1e-6").error
    assert cli(*command).status == 0
    assert hub.files("team/small").keys() >= COMPLETE


def test_a_ruined_model_is_stopped_by_default(hub, base, packed, cli):
    rewrite(packed, ruin)
    assert "above the limit of 1." in cli("push", packed, "team/small", "--base-model", base).error
    assert list(hub.files("team/small")) == [".gitattributes"]


@pytest.mark.parametrize("name", ["model.norm.weight", "mtp.norm.weight"])
def test_a_model_that_is_not_finite_is_never_pushed(hub, base, tmp_path, name):
    rewrite(base, lambda tensors: tensors.update({name: torch.full([64], torch.nan)}))
    with pytest.raises(PushError, match="not finite"):
        from_folder(base, output=tmp_path / "out", max_kl=float("inf"))
    assert list(hub.files("team/small")) == [".gitattributes"]
    assert json.loads((tmp_path / "out/hf_quant_report.json").read_text())["quality"]["finite"] is False


@pytest.mark.parametrize("way", [from_folder, by_method])
def test_the_command_after_a_failed_upload_finishes_the_push(hub, base, cli, way, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    hub.fail("/commit/", 500)
    with pytest.raises(PushError, match="500") as caught:
        way(base, private=True)
    hub.faults.clear()
    monkeypatch.setattr("hf_quant_plugin.make.workflows.finishing.measure", lambda *_: pytest.fail("measured again"))
    shutil.rmtree(base)
    _, *command = shlex.split(str(caught.value).partition("To retry: ")[2])
    assert cli(*command).status == 0
    assert hub.files("team/small").keys() >= COMPLETE
    assert b"license_name: tiny-licence" in hub.files("team/small")["README.md"]


def test_weights_that_changed_are_measured_again(hub, base, cli, tmp_path):
    assert cli("quantize", base, "-o", tmp_path / "out", "-r", NEAREST, "--eval").status == 0
    rewrite(tmp_path / "out", ruin)
    assert "above the limit" in cli("push", tmp_path / "out", "team/small").error


def test_an_edited_card_and_its_images_are_pushed_and_stray_files_are_not(hub, base, cli, tmp_path):
    out = tmp_path / "out"
    assert cli("quantize", base, "-o", out, "-r", NEAREST).status == 0
    card = (out / "README.md").read_text().replace("## Use", "![logo](logo.png)\n\n## Use")
    for name, content in {"README.md": card, "logo.png": "image", "rows.jsonl": "private"}.items():
        (out / name).write_text(content)
    result = cli("push", out, "team/small")
    assert "not pushed: rows.jsonl" in result.err
    files = hub.files("team/small")
    assert files["README.md"].decode() == card
    assert "logo.png" in files
    assert "rows.jsonl" not in files

    (out / "README.md").write_text(f"Log in with hf_{'a' * 34}")
    assert "README.md contains an access token" in cli("push", out, "team/small").error


def test_without_a_base_model_the_push_says_what_went_unchecked(hub, base, packed, cli):
    shutil.rmtree(base)
    assert "cannot be checked" in cli("push", packed, "team/small", "--max-kl", 0.5).error
    assert "--base-model" in cli("push", packed, "team/small").err
    assert b"no comparison" in hub.files("team/small")["README.md"]


def test_a_loaded_checkpoint_is_pushed_again_with_its_records(hub, base):
    rewrite(base, lambda tensors: tensors.update(MTP))
    hub.add("team/base", base)
    from_folder("team/base")
    tf.AutoModelForCausalLM.from_pretrained("team/small").push_to_hub("team/copy", tags=["copied"])
    first, second = hub.files("team/small"), hub.files("team/copy")
    assert second.keys() >= COMPLETE
    assert tensors_of(second).keys() == tensors_of(first).keys()
    card = ModelCard(second["README.md"].decode())
    assert card.data.base_model == "team/base"
    assert "copied" in card.data.tags
    assert '"team/copy"' in card.text


def test_a_model_in_memory_is_compared_with_the_commit_that_it_came_from(hub, base, tmp_path):
    hub.add("team/base", base)
    repo = hub.repos["team/base"]
    repo.refs["v1"] = repo.at().sha
    repo.commit(
        "main", read_folder(save_base(tmp_path / "retrained", models.tiny("byte_llama", seed=1))), "Train again"
    )
    model = tf.AutoModelForCausalLM.from_pretrained("team/base", revision="v1")
    report = quantize_and_push(model, "team/small", NEAREST).report
    assert report.base_revision == repo.refs["v1"]
    assert report.quality["kl"] < 0.1


def test_a_model_that_does_not_reload_as_it_is_stays_here(hub, base):
    model = tf.AutoModelForCausalLM.from_pretrained(base, quantization_config=HfQuantConfig(recipe=NEAREST))
    model.model.register_buffer("steering", torch.ones(3))
    with pytest.raises(HfQuantError, match="steering"):
        model.push_to_hub("team/small")
    assert not hub.repos


def test_a_model_that_was_never_saved_can_be_pushed(hub):
    with pytest.warns(FallbackWarning, match="base model is unknown"):
        published = quantize_and_push(models.tiny("byte_llama"), "team/small", NEAREST, progress=False)
    assert "random token ids" in published.report.quality["text"]
    assert published.url.startswith(f"{hub.url}/team/small/commit/")


@pytest.mark.parametrize("way", ["folder", "memory"])
def test_a_recipe_that_only_smooths_publishes_a_dense_model(hub, base, data, way):
    model = base if way == "folder" else tf.AutoModelForCausalLM.from_pretrained(base)
    published = quantize_and_push(model, "team/small", "SmoothQuantModifier: {}", dataset=data, num_samples=1)
    files = hub.files("team/small")
    assert published.report.quality["kl"] < 1e-6
    assert "quantization_config" not in json.loads(files["config.json"])
    assert "SmoothQuantModifier" in str(yaml.safe_load(files["recipe.yaml"]))
    assert "quantized" not in ModelCard(files["README.md"].decode()).data.tags


@pytest.mark.parametrize("way", [from_folder, by_method])
def test_experts_are_published_packed(hub, tmp_path, way):
    sizes = {
        key: getattr(models.tiny("byte_llama").config, key)
        for key in ("vocab_size", "hidden_size", "intermediate_size")
    }
    config = tf.MixtralConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2
    )
    way(save_base(tmp_path / "moe", tf.MixtralForCausalLM(config)))
    files = hub.files("team/small")
    assert "model.layers.0.block_sparse_moe.experts.1.w3.weight_packed" in tensors_of(files)
    assert b"meets the rules of vLLM" in files["README.md"]
    assert (b"keep the import" in files["README.md"]) == (STOCK_REFUSAL_KEY.encode() in files["config.json"])


def test_a_model_that_reads_images_is_measured_on_the_images_left_over(hub, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tf.ViTForImageClassification(tf.ViTConfig(**sizes, image_size=8, patch_size=4)).save_pretrained(tmp_path / "vit")
    images = [{"pixel_values": image} for image in torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))]
    quality = quantize_and_push(tmp_path / "vit", "team/small", dataset=images, num_samples=4).report.quality
    assert quality["rows"] == 2
    assert quality["perplexity"] is None
    assert quality["kl"] >= 0
    assert ModelCard.load(f"{snapshot_download('team/small')}/README.md").data.pipeline_tag == "image-classification"
    with pytest.warns(FallbackWarning, match="saw every row"):
        quantize_and_push(tmp_path / "vit", "team/small", dataset=images, num_samples=6)
