"""Which files travel, and what is taken out of them."""

import json

import pytest
from huggingface_hub import constants

from hf_quant_plugin import CheckpointError, FallbackWarning
from hf_quant_plugin.checkpoint.auxiliary import all_files, companions, copy_auxiliary_files
from hf_quant_plugin.hub import contents
from hf_quant_plugin.hub.source import Source

WANTED = {
    "config.json": json.dumps({"auto_map": {"AutoModel": "net.Net", "AutoTokenizer": [None, "a/b--words.Words"]}}),
    "net.py": "from .parts.blocks import Block\nfrom . import (\n    first,\n    second,\n)\nimport train\n",
    "parts/blocks.py": "from .deep import x",
    **dict.fromkeys(["parts/deep.py", "first.py", "second.py", "modeling_extra.py"], ""),
    **dict.fromkeys(["License.md", "MODEL_LICENCE", "NOTICE", "USE_POLICY.md", "spiece.model", "vocab.txt"], ""),
    **dict.fromkeys(["video_preprocessor_config.json", "1_Pooling/config.json"], "{}"),
    "additional_chat_templates/tools.jinja": "",
}
UNWANTED = ["train.py", "words.py", "onnx/tokenizer.json", "4_bit/config.json", ".git/LICENSE", "trainer_state.json"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def test_the_same_companions_come_from_a_folder_and_from_the_hub(hub, tmp_path):
    folder = write(tmp_path / "model", WANTED | dict.fromkeys([*UNWANTED, "model.safetensors"], "{}"))
    hub.add("team/base", folder)
    for source in (Source(str(folder)), Source("team/base")):
        assert set(companions(source.folder)) == WANTED.keys() - {"config.json"}
    assert not any("safetensors" in request for request in hub.requests)


def test_a_saved_tokenizer_is_not_mixed_with_the_bases(tmp_path):
    old = dict.fromkeys(
        ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "spiece.model"], "{}"
    )
    new = write(tmp_path / "new", {"tokenizer_config.json": '{"changed": 1}'})
    copy_auxiliary_files(write(tmp_path / "old", old), new)
    assert all_files(new) == ["spiece.model", "tokenizer_config.json"]
    assert "changed" in (new / "tokenizer_config.json").read_text()


def test_offline_the_cached_files_are_used(hub, base, monkeypatch):
    hub.add("team/base", base)
    folder = Source("team/base").folder
    (folder / "LICENSE").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(FallbackWarning, match="only the cached files"):
        assert Source("team/base").folder == folder


def test_paths_and_tokens_are_scrubbed_without_writing_through_a_link(tmp_path):
    kept = {"token": "<s>", "vocab_file": "vocab.txt", "eos_token": "/end", "vision": {"_name_or_path": "team/tower"}}
    private = {"_name_or_path": "/home/me/m", "merges_file": "C:\\me\\merges.txt", "use_auth_token": "x"}
    original = json.dumps(kept | private | {"text": {"name_or_path": "../m", "token": "hf_x"}})
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").symlink_to(write(tmp_path, {"blob": original}) / "blob")
    contents.scrub(tmp_path / "model")
    assert json.loads((tmp_path / "model/config.json").read_text()) == kept | {"text": {}}
    assert (tmp_path / "blob").read_text() == original


@pytest.mark.parametrize(
    "index", ["[", "[]", "{}", '{"weight_map": {"a": "gone"}}', '{"weight_map": {"a": "../blob"}}']
)
def test_a_bad_index_is_refused(tmp_path, index):
    write(tmp_path, {"blob": "", "model/model.safetensors.index.json": index})
    with pytest.raises(CheckpointError, match=r"index\.json"):
        contents.model_files(tmp_path / "model")
