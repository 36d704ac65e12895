"""The real Hub client against the loopback server."""

import shlex
import time

import pytest
from huggingface_hub import constants
from support.hub import read_folder
from support.loopback import DROP, DROP_AFTER, READER, Refusal

from hf_quant_plugin.make.workflows.hub.failures import PushError, naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.hub.upload import Destination

FILES = {"config.json": b"{}", "model.safetensors": b"weights", "README.md": b"---\nlicense: mit\n---\nA card"}


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    return waits


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "a model"
    folder.mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    return folder


def push(folder, repo_id="team/small", **options):
    destination = Destination(repo_id, **options)
    destination.open()
    with naming_retry(lambda: destination.command(folder)):
        return destination.upload(folder, list(FILES))


def commits(hub, repo_id="team/small"):
    return len(hub.repos[repo_id].commits) - 1


def test_one_commit_replaces_an_earlier_model_and_keeps_other_files(hub, folder):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "recipe.yaml"]
    kept = {"LICENSE": b"x", "assets/logo.png": b"y", "onnx/model.safetensors": b"z", ".gitattributes": b""}
    hub.add("team/small", dict.fromkeys(stale, b"old") | kept)
    commit = push(folder, commit_message="Four bits", overwrite=True)
    assert hub.files("team/small") == FILES | kept
    assert commits(hub) == 1
    assert hub.repos["team/small"].at(commit.oid).message == "Four bits"


def test_a_bare_name_gets_its_owner_and_private_is_honoured(hub, folder):
    push(folder, "small", private=True)
    assert hub.repos["team/small"].private
    assert hub.files("team/small").items() >= FILES.items()


def test_private_refuses_a_public_repository(hub, folder):
    hub.add("team/small")
    with pytest.raises(PushError, match="is public"):
        push(folder, private=True)
    assert commits(hub) == 0


@pytest.mark.parametrize("branch", ["int4", "release/int4"])
def test_a_branch_is_created_and_main_stays(hub, folder, branch):
    hub.add("team/small", {"pytorch_model.bin": b"dense"})
    push(folder, revision=branch)
    assert hub.files("team/small", branch) == FILES | {".gitattributes": b""}
    assert "config.json" not in hub.files("team/small")


def test_someone_elses_repository_takes_a_pull_request_only(hub, folder):
    hub.add("other/small")
    with pytest.raises(PushError, match=r"403.*pull request"):
        Destination("other/small").open()
    assert push(folder, "other/small", create_pr=True).pr_num == 1
    assert hub.files("other/small", "refs/pr/1").items() >= FILES.items()
    assert "config.json" not in hub.files("other/small")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("token", "message"), [("expired", "401"), (READER, "403"), (False, "needs a token")])
def test_bad_tokens_show_before_any_upload(hub, token, message, exists):
    if exists:
        hub.add("team/small")
    with pytest.raises(PushError, match=message):
        Destination("team/small", token=token).open()


def test_the_base_models_main_branch_is_refused(hub):
    origins = Origins(inputs=[("team/base", "main")])
    for name in ("Team/Base", "base"):
        with pytest.raises(PushError, match="is the base model"):
            Destination(name, overwrite=True).open(origins)
    Destination("team/base", revision="int4").open(origins)
    assert "int4" in hub.repos["team/base"].refs


@pytest.mark.parametrize("name", ["a/b/c", "", "a b", "https://example.org/a", "./out"])
def test_bad_ids_are_refused(name):
    with pytest.raises(PushError, match="owner/name"):
        Destination(name).check()


@pytest.mark.parametrize("step", ["/commit/", "/blobs/", "/objects/batch"])
@pytest.mark.parametrize("fault", [429, 500, DROP, DROP_AFTER])
def test_a_passing_fault_still_gives_one_commit(hub, folder, waits, step, fault):
    hub.fail(step, fault, times=1)
    push(folder)
    assert hub.files("team/small").items() >= FILES.items()
    assert commits(hub) == 1
    assert len(waits) == 1


@pytest.mark.parametrize("step", ["/commit/", "/blobs/"])
@pytest.mark.parametrize("fault", [401, 403, 412, 429, 500, DROP])
def test_a_lasting_fault_changes_nothing_and_gives_the_command(hub, folder, step, fault):
    hub.fail(step, fault)
    with pytest.raises(PushError, match="connection failed" if fault == DROP else str(fault)) as caught:
        push(folder, private=True, revision="int4")
    command = shlex.split(str(caught.value).partition("To retry: ")[2])
    assert command == ["hf-quant", "push", str(folder), "team/small", "--private", "--revision", "int4"]
    assert commits(hub) == 0
    assert read_folder(folder) == FILES


@pytest.mark.parametrize("status", [400, 401, 403, 412, 429, 500])
def test_an_error_keeps_the_servers_words(hub, folder, status):
    hub.fail("/commit/", Refusal(status, message="The storage quota is used up"))
    with pytest.raises(PushError, match="The storage quota is used up"):
        push(folder)


@pytest.mark.parametrize("headers", [{"Retry-After": 55}, {"RateLimit": '"api";r=0;t=55'}])
def test_a_rate_limit_keeps_its_waiting_time(hub, folder, headers):
    hub.fail("/commit/", Refusal(429, headers=headers))
    with pytest.raises(PushError, match="wait 55 seconds"):
        push(folder)


def test_a_rule_that_ignores_the_weights_shows_before_any_work(hub):
    hub.add("team/small", {".gitignore": b"*.safetensors"})
    with pytest.raises(PushError, match=r"\.gitignore .* model\.safetensors"):
        Destination("team/small").open()


def test_no_commit_is_made_that_would_lack_a_file(hub, folder):
    hub.add("team/small", {".gitignore": b"*.md"})
    with pytest.raises(PushError, match=r"\.gitignore .* README\.md"):
        push(folder)
    assert commits(hub) == 0


def test_weights_that_appear_during_a_run_are_not_replaced(hub, folder):
    destination = Destination("team/small")
    destination.open()
    hub.repos["team/small"].commit("main", {"model.safetensors": b"a colleague's"}, "Train")
    with pytest.raises(PushError, match="--overwrite"):
        destination.upload(folder, list(FILES))
    assert hub.files("team/small") == {"model.safetensors": b"a colleague's"}


@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "tf_model.h5", "a.gguf", "onnx/model.onnx"],
)
def test_others_weights_in_any_format_stop_a_push(hub, name):
    hub.add("team/small", {name: b"theirs"})
    with pytest.raises(PushError, match="--overwrite"):
        Destination("team/small").open()


def test_a_branch_with_weights_of_its_own_is_protected_as_main_is(hub):
    hub.add("team/small")
    hub.repos["team/small"].commit("v2", {"model.safetensors": b"theirs"}, "Train")
    with pytest.raises(PushError, match="--overwrite"):
        Destination("team/small", revision="v2").open()


def test_an_unanswered_pull_request_is_not_opened_twice(hub, folder):
    hub.fail("/commit/", DROP_AFTER, times=1)
    with pytest.raises(PushError, match="connection failed"):
        push(folder, create_pr=True)
    assert sorted(hub.repos["team/small"].refs) == ["main", "refs/pr/1"]


def test_xet_sends_the_weights_in_the_same_single_commit(hub, folder, monkeypatch):
    pytest.importorskip("hf_xet")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    push(folder)
    assert any("/v1/xorbs/" in request for request in hub.requests)
    assert commits(hub) == 1
    assert hub.files("team/small")["model.safetensors"].startswith(b"xet:")
