"""Which files travel, and what is taken out of them."""

import json

import pytest
from huggingface_hub import constants

from hf_quant_plugin import CheckpointError, FallbackWarning
from hf_quant_plugin.checkpoint.auxiliary import all_files, auxiliary_files
from hf_quant_plugin.checkpoint.copying import read_auxiliary, read_scrubbed
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.workflows.hub import contents
from hf_quant_plugin.write.saving.users_files import write_auxiliary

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


def test_the_same_files_come_from_a_folder_and_from_the_hub(hub, tmp_path):
    folder = write(tmp_path / "model", WANTED | dict.fromkeys([*UNWANTED, "model.safetensors"], "{}"))
    hub.add("team/base", folder)
    for source in (CheckpointSource.of(str(folder)), CheckpointSource.of("team/base")):
        assert set(auxiliary_files(source.folder)) == WANTED.keys() - {"config.json"}
    assert not any("safetensors" in request for request in hub.requests)


def test_a_saved_tokenizer_is_not_mixed_with_the_bases(tmp_path):
    names = ["tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "spiece.model", "LICENSE"]
    new = write(tmp_path / "new", {"tokenizer_config.json": '{"changed": 1}'})
    write_auxiliary(new, read_auxiliary(write(tmp_path / "old", dict.fromkeys(names, "{}"))))
    assert all_files(new) == ["LICENSE", "tokenizer_config.json"]
    assert "changed" in (new / "tokenizer_config.json").read_text()


def test_paths_and_tokens_are_scrubbed(tmp_path):
    kept = {"token": "<s>", "vocab_file": "vocab.txt", "eos_token": "/end", "vision": {"_name_or_path": "team/tower"}}
    private = {"_name_or_path": "/home/me/m", "merges_file": "C:\\me\\merges.txt", "use_auth_token": "x"}
    write(tmp_path, {"config.json": json.dumps(kept | private | {"text": {"name_or_path": "../m", "token": "hf_x"}})})
    assert json.loads(read_scrubbed(tmp_path, "config.json")) == kept | {"text": {}}


@pytest.mark.slow
def test_links_are_followed_only_to_the_models_own_files(hub, base, cli, tmp_path):
    out, recipe = tmp_path / "out", "QuantizationModifier: {scheme: W8A16, ignore: [lm_head]}"
    targets = {"NOTICE": "../secret", "NOTICE.txt": ".env"}
    for link, target in targets.items():
        (base / target).write_text("a secret")
        (base / link).symlink_to(target)
    (base / "COPYING").symlink_to("LICENSE")
    assert "links that lead out" in cli("quantize", base, "-o", out, "-r", recipe).err
    assert not list(out.glob("NOTICE*"))
    assert (out / "COPYING").read_text() == "Do as you please."

    for number, (link, target) in enumerate(targets.items()):
        (out / link).symlink_to(base / target)
        (out / f"logo{number}.png").symlink_to(base / target)
    (out / "README.md").write_text("![logo](logo0.png) ![logo](logo1.png)")
    assert cli("push", out, "team/small").status == 0
    assert b"a secret" not in hub.files("team/small").values()


def test_offline_the_cached_files_are_used(hub, base, monkeypatch):
    hub.add("team/base", base)
    folder = CheckpointSource.of("team/base").folder
    (folder / "LICENSE").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(FallbackWarning, match="only the cached files"):
        assert CheckpointSource.of("team/base").folder == folder


@pytest.mark.parametrize(
    "index", ["[", "[]", "{}", '{"weight_map": {"a": "gone"}}', '{"weight_map": {"a": "../blob"}}']
)
def test_a_bad_index_is_refused(tmp_path, index):
    write(tmp_path, {"blob": "", "model/model.safetensors.index.json": index})
    with pytest.raises(CheckpointError, match=r"index\.json"):
        contents.model_files(CheckpointSource.of(tmp_path / "model"))
