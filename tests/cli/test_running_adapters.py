"""`convert`, `generate` and `chat` on adapters, and the token of a private base."""

import copy
import io
import json
import pickle
import shutil

import peft
import pytest
import torch
import transformers as tf
from support import models, runs
from support.hub import byte_tokenizer, save_base
from support.loopback import READER
from support.models import distance, logits

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.fold_record import FOLDS_FILE
from hf_quant_plugin.cli.output import printable

pytestmark = pytest.mark.slow


def load(name, cls=tf.AutoModelForCausalLM, **kwargs):
    return cls.from_pretrained(name, dtype=torch.float32, **kwargs)


def trained(model, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear", **settings}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    return model.eval()


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A dense model with a tokenizer, its adapter and its folded quantization. Tests must not change them."""
    folder, model = tmp_path_factory.mktemp("adapters"), models.tiny("byte_llama", initializer_range=0.1)
    for name, weight in model.named_parameters():
        if name.endswith(("layernorm.weight", "v_proj.weight", "up_proj.weight")):
            weight.data[::8] *= 5
    save_base(folder / "dense", model)
    trained(load(folder / "dense")).save_pretrained(folder / "adapter")
    data = list(models.tokens(8, vocabulary=250))
    runs.run(folder / "dense", folder / "folded", runs.recipe("RealignModifier", "W8A16"), dataset=data)
    return folder


def as_stored(base, adapter, monkeypatch):
    """The logits in a runtime that applies the adapter's tensors as they are."""
    model = load(base).dequantize()
    with monkeypatch.context() as patched:
        patched.setenv("HF_QUANT_DISABLE", "1")
        return logits(peft.PeftModel.from_pretrained(model, adapter))


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_a_converted_adapter_is_right_with_and_without_the_plugin(made, tmp_path, cli, monkeypatch, settings):
    reference = trained(load(made / "dense"), **settings)
    reference.save_pretrained(tmp_path / "adapter")
    expected, out = logits(reference), tmp_path / "out"
    assert cli("convert", tmp_path / "adapter", "--base-model", made / "folded", "-o", out, "--json").json["rescaled"]
    assert distance(as_stored(made / "folded", tmp_path / "adapter", monkeypatch), expected) > 0.15
    assert distance(as_stored(made / "folded", out, monkeypatch), expected) < 0.06
    assert distance(logits(hq.load(out, dtype=torch.float32)), expected) < 0.06
    assert distance(logits(peft.PeftModel.from_pretrained(load(made / "dense"), out)), expected) < 0.01


def test_converting_again_changes_nothing_and_converting_back_undoes_it(made, tmp_path, cli):
    def convert(adapter, base, output, *more):
        return cli("convert", adapter, "--base-model", made / base, "-o", tmp_path / output, "--json", *more).json

    convert(made / "adapter", "folded", "once")
    assert not convert(tmp_path / "once", "folded", "again")["rescaled"]
    convert(tmp_path / "once", "dense", "again", "--overwrite")
    torch.testing.assert_close(runs.tensors_in(tmp_path / "again"), runs.tensors_in(made / "adapter"))
    assert not (tmp_path / "again" / FOLDS_FILE).exists()


def test_convert_refuses_what_it_cannot_write(made, tmp_path, cli):
    adapter, base = made / "adapter", ["--base-model", made / "folded"]
    assert "convert_lora_to_gguf" in cli("convert", adapter, *base, "-o", tmp_path / "lora.gguf").error
    assert "leave out --dense" in cli("convert", adapter, *base, "-o", tmp_path / "out", "--dense").error
    assert "never overwritten" in cli("convert", adapter, *base, "-o", made / "folded", "--overwrite").error
    other = models.saved(tmp_path / "gpt2", "gpt2")
    assert "has no layer" in cli("convert", adapter, "--base-model", other, "-o", tmp_path / "out").error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("base", [None, "folded"])
def test_generate_and_chat_run_an_adapter(made, cli, monkeypatch, base):
    model = peft.PeftModel.from_pretrained(load(made / (base or "dense")), made / "adapter")
    tokenizer, turn = byte_tokenizer(), [{"role": "user", "content": "Hi"}]
    ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(input_ids=ids, max_new_tokens=8)[0, ids.shape[1] :])
    arguments = ["--max-new-tokens", 8, "--temperature", 0, *(["--base-model", made / base] if base else [])]
    assert cli("generate", made / "adapter", "Hi", "--json", *arguments).json["text"] == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAnd?\n"))
    result = cli("chat", made / "adapter", *arguments)
    assert result.status == 0, result.err
    assert result.out.startswith(printable(expected))


@pytest.mark.parametrize(
    ("cls", "task"),
    [(tf.AutoModel, None), (tf.AutoModel, "FEATURE_EXTRACTION"), (tf.AutoModelForTokenClassification, "TOKEN_CLS")],
)
def test_load_takes_the_class_that_an_adapter_was_trained_on(made, tmp_path, cls, task):
    model = trained(load(made / "folded", cls), target_modules=["q_proj"], task_type=task)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(hq.load(tmp_path, dtype=torch.float32)), logits(model))


def test_load_names_the_remedy_for_a_base_that_is_gone_or_wrong(made, tmp_path):
    adapter = shutil.copytree(made / "adapter", tmp_path / "adapter")
    runs.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(hq.CheckpointError, match=r"cannot be found.*--base-model"):
        hq.load(adapter)
    with pytest.raises(hq.CheckpointError, match=r"does not fit.*--base-model"):
        hq.load(adapter, base_model=models.saved(tmp_path / "shallow", "byte_llama", depth=1))


def test_an_adapter_and_its_base_load_from_private_repositories(made, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.add("team/folded", made / "folded", private=True)
    hub.add("team/adapter", made / "adapter", private=True)
    model = hq.load("team/adapter", base_model="team/folded", token=READER, dtype=torch.float32)
    assert torch.equal(logits(model), logits(peft.PeftModel.from_pretrained(load(made / "folded"), made / "adapter")))


def test_a_token_stays_with_its_model_and_is_never_stored(made, hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    hub.add("team/base", made / "dense", private=True)
    model = copy.deepcopy(load("team/base", token=READER))
    load("team/base", local_files_only=True)  # a later load of the same repository, without the token
    hq.quantize(model, runs.NEAREST, progress=False)
    model.save_pretrained(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists()
    assert json.loads((tmp_path / "out/hf_quant_report.json").read_text())["base_model"] == "team/base"
    assert READER.encode() not in pickle.dumps(model)
    assert not [path for path in (tmp_path / "out").iterdir() if READER.encode() in path.read_bytes()]
