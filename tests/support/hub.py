"""Fixtures for the tests of publishing, the command line and the examples. No request leaves 127.0.0.1."""

import json
import os
import random
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import huggingface_hub
import pytest
import transformers as tf
from huggingface_hub import constants
from support import models
from support.loopback import WRITER, Hub
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from hf_quant_plugin.cli import main

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
NEAREST = "QuantizationModifier: {scheme: W4A16, targets: [Linear], ignore: [lm_head]}"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[bot]' if add_generation_prompt }}"
BASE_CARD = """\
---
license: other
license_name: tiny-licence
license_link: LICENSE
language: [en, fr]
tags: [tiny, onnx]
base_model: team/ancestor
---
# Tiny
"""
WORDS = ["quartz", "zephyr", "marmot", "lintel", "oxbow", "fjord", "kumquat", "sprocket", "wombat", "gizmo"]


def byte_tokenizer():
    alphabet = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=TEMPLATE)


def save_base(folder, model=None):
    (model or models.tiny("byte_llama")).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "README.md").write_text(BASE_CARD)
    (folder / "LICENSE").write_text("Do as you please.")
    return folder


def sentences(count=24, seed=0):
    choose = random.Random(seed).choices
    return [" ".join(choose(WORDS, k=12)) for _ in range(count)]


def read_folder(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@cache
def _pristine(root):
    return save_base(root / "pristine-base")


@pytest.fixture
def base(tmp_path, tmp_path_factory):
    """A dense model with tokenizer, card and licence, in a folder that the test may change."""
    return shutil.copytree(_pristine(tmp_path_factory.getbasetemp()), tmp_path / "base")


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences()))
    return path


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Leaves the card's plot undrawn, unless a test asks for `real_plot`. Drawing takes longer than a whole push."""
    if "real_plot" not in request.fixturenames:
        monkeypatch.setattr("hf_quant_plugin.write.saving.card.plot.draw", lambda *_: b"a plot")


@pytest.fixture
def real_plot():
    """Lets a test draw the card's plot in spite of `no_plot`."""


@pytest.fixture
def packed(base, tmp_path):
    """The base, rounded to nearest in memory and saved."""
    from hf_quant_plugin import quantize

    model = tf.AutoModelForCausalLM.from_pretrained(base)
    quantize(model, NEAREST, progress=False)
    model.save_pretrained(tmp_path / "packed")
    return tmp_path / "packed"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """A Hub on the loopback interface, which this process and its children use in place of the real one."""
    server, home = Hub(), tmp_path / "hf-home"
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING")) and "QUANT" not in name]:
        monkeypatch.delenv(name)
    environment = {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_TOKEN": WRITER, "NO_PROXY": "127.0.0.1"}
    for name, value in {**environment, "HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_TELEMETRY": 1}.items():
        monkeypatch.setenv(name, str(value))
    # The client read its environment when it was imported.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_TOKEN_PATH": str(home / "token")}
    settings |= {"HF_HUB_CACHE": str(home / "hub"), "HF_ASSETS_CACHE": str(home / "assets"), "HF_HUB_OFFLINE": False}
    for name, value in {**settings, "HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr(tf.utils.hub, "_hf_api", None, raising=False)
    yield server
    server.shutdown()
    server.server_close()


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The one line that a failed command ends with."""
        assert self.status != 0, self.out
        assert "Traceback" not in self.err
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.err.endswith(line + "\n")
        return line


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return Result(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
