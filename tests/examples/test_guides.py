"""Every command and script of the walk-throughs, in order, on tiny models."""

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
    """One block and a short context, since most guides have the model write its own calibration text."""
    return save_base(folder, models.tiny("byte_llama", num_hidden_layers=1, max_position_embeddings=48))


WALK_THROUGHS = [
    "embeddings",
    "export-for-ollama",
    "fine-tune",
    "fit-a-memory",
    "publish-for-vllm",
    "speech-and-vision",
]
GUIDES = [Path(__file__).resolve().parents[2] / "docs" / "guides" / f"{name}.md" for name in WALK_THROUGHS]
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": save_language_model,
    "sentence-transformers/all-MiniLM-L6-v2": save_embedder,
    "openai/whisper-tiny": media.save_speech_model,
    "HuggingFaceTB/SmolVLM-256M-Instruct": media.save_vision_model,
}
OTHER_PROGRAMS = ("vllm", "ollama", "echo")


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_guide(guide, cli, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = guide.read_text()
    for index, (name, save) in enumerate(STAND_INS.items()):
        text = text.replace(name, str(save(tmp_path / f"model{index}"))) if name in text else text
    Path("texts.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in sentences()))
    chats = ({"messages": [{"role": "user", "content": row}]} for row in sentences())
    Path("chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    media.write_clips(Path("clips"), 1)
    media.write_images(Path("photos"), 1)

    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, {})
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            assert program in ("hf-quant", *OTHER_PROGRAMS)
            if program == "hf-quant":
                assert (result := cli(*arguments)).status == 0, result.err
    outputs, pushes = re.findall(r"--output (\S+)", text), re.findall(r"--push (\S+)", text)
    assert outputs or pushes
    assert hub.repos.keys() == set(pushes)
    for output in outputs:
        assert Path(output).read_bytes()[:4] == b"GGUF" if output.endswith(".gguf") else packed_layers(load(output))
