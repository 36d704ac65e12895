"""Every command and script of the walk-throughs, the notebook and the README, in order, on tiny models."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support import media, models
from support.hub import save_base, sentences
from support.packing import packed_layers
from support.sentence_models import save_embedder

from hf_quant_plugin import load

pytestmark = pytest.mark.slow


def save_language_model(folder):
    """One block and a short context, which keep calibration quick."""
    return save_base(folder, models.tiny("byte_llama", num_hidden_layers=1, max_position_embeddings=48))


DOCS = Path(__file__).resolve().parents[2] / "docs"
WALK_THROUGHS = [
    "get-started/quickstart",
    "guides/embeddings",
    "guides/export-for-ollama",
    "guides/fine-tune",
    "guides/fit-a-memory",
    "guides/publish-for-vllm",
    "guides/speech-and-vision",
]
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": save_language_model,
    "sentence-transformers/all-MiniLM-L6-v2": save_embedder,
    "openai/whisper-tiny": media.save_speech_model,
    "HuggingFaceTB/SmolVLM-256M-Instruct": media.save_vision_model,
}
OTHER_PROGRAMS = ("vllm", "ollama", "llama-cli", "echo")


def with_stand_ins(text, folder):
    """The text with a tiny model, saved in this folder, in place of each model from the Hub."""
    for index, (name, save) in enumerate(STAND_INS.items()):
        if name in text:
            text = text.replace(name, str(save(folder / f"model{index}")))
    return text


@pytest.mark.parametrize("guide", WALK_THROUGHS)
def test_guide(guide, cli, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = with_stand_ins((DOCS / f"{guide}.md").read_text(encoding="utf-8"), tmp_path)
    Path("texts.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in sentences()))
    chats = ({"messages": [{"role": "user", "content": row}]} for row in sentences())
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    media.write_clips(Path("clips"), 1)
    media.write_images(Path("photos"), 1)

    blocks = re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)
    for language, block in blocks:
        if language == "python":
            exec(block, {})
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            assert program in ("hf-quant", *OTHER_PROGRAMS)
            if program == "hf-quant":
                assert (result := cli(*arguments)).status == 0, result.err
    commands = "".join(block for _, block in blocks)
    outputs, pushes = re.findall(r"--output (\S+)", commands), re.findall(r"--push (\S+)", commands)
    assert outputs or pushes
    assert hub.repos.keys() == set(pushes)
    for output in outputs:
        assert Path(output).read_bytes()[:4] == b"GGUF" if output.endswith(".gguf") else packed_layers(load(output))


def test_notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = json.loads((DOCS / "get-started/notebook.ipynb").read_text(encoding="utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    variables = {}
    exec(with_stand_ins(code, tmp_path), variables)
    assert packed_layers(variables["small"])
    assert 0 < variables["quality"].kl < 0.05


def test_readme(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS.parent / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    variables = {}
    exec(with_stand_ins(code, tmp_path), variables)
    assert packed_layers(variables["chat"].model)
    assert "'role': 'assistant'" in capsys.readouterr().out
