"""The server opens no file or address that a request names, unless it was started with an option for that."""

import base64
import json

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient
from support import media

from hf_quant_plugin.cli.request_guard import MediaPolicy, RequestGuard

ADDRESS = "https://example.invalid/a.png"


def chat(part):
    return {"messages": [{"role": "user", "content": [{"type": "text", "text": "/etc is a folder"}, part]}]}


FORMS = {
    "image": lambda name: chat({"type": "image_url", "image_url": {"url": name, "detail": "low-res"}}),
    "bare image": lambda name: chat({"type": "image_url", "image_url": name}),
    "video": lambda name: chat({"type": "video_url", "video_url": {"url": name}}),
    "audio": lambda name: chat({"type": "audio_url", "audio_url": {"url": name}}),
    "audio data": lambda name: chat({"type": "input_audio", "input_audio": {"data": name}}),
    "response": lambda name: {"input": [{"type": "input_image", "image_url": name}]},
    "tool output": lambda name: {
        "input": [{"type": "function_call_output", "output": [{"type": "input_image", "image_url": name}]}]
    },
    "asset": lambda name: {"assets": {"<a>": {"data_base64": name}}},
    "processor argument": lambda name: {"chat_template_kwargs": {"processor_kwargs": {"images": [name]}}},
}


def client(**allowed):
    """A client of a guarded application that answers with the body that it got."""

    async def echo(request):
        return Response(await request.body())

    return TestClient(RequestGuard(Starlette(routes=[Route("/", echo, methods=["POST"])]), MediaPolicy(**allowed)))


@pytest.fixture
def picture(tmp_path):
    return media.write_images(tmp_path / "media", 1) / "00.png"


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_file_needs_its_folder_allowed(form, picture):
    assert "--media-folder" in client(urls=True).post("/", json=form(str(picture))).json()["detail"]
    assert client(folder=picture.parent).post("/", json=form(str(picture))).status_code == 200


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_an_address_needs_its_option(form, tmp_path):
    assert "--media-urls" in client(folder=tmp_path).post("/", json=form(ADDRESS)).json()["detail"]
    assert client(urls=True).post("/", json=form(ADDRESS)).status_code == 200


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_inline_media_reach_the_server_unchanged(form, prefix, picture):
    body = form(prefix + base64.b64encode(picture.read_bytes()).decode())
    assert client().post("/", json=body).json() == body


@pytest.mark.parametrize("name", ["allowed/../media/00.png", "allowed/link.png", "allowed/missing.png"])
def test_a_path_cannot_lead_out_of_the_allowed_folder(tmp_path, picture, name):
    (tmp_path / "allowed").mkdir()
    (tmp_path / "allowed/link.png").symlink_to(picture)
    answer = client(folder=tmp_path / "allowed").post("/", json=FORMS["image"](f"{tmp_path}/{name}"))
    assert answer.status_code == 400


def test_a_path_that_reads_as_base64_is_not_taken_for_inline_media(picture, monkeypatch):
    monkeypatch.chdir(picture.parent)
    picture.rename("scan")
    assert client().post("/", json=FORMS["image"]("scan")).status_code == 400
    assert client().post("/", files={"file": base64.b64decode("scan")}).status_code == 400
    assert client().post("/", files={"file": b"other"}).status_code == 200


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400),
        ({"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"}}, 200),
        ({"generation_config": json.dumps({"custom_generate": "team/code"})}, 400),
        ({"generation_config": json.dumps({"top_k": 3})}, 200),
        ({"tools": [{"parameters": {"properties": {"image_url": {"type": "string", "default": ADDRESS}}}}]}, 200),
    ],
)
def test_other_fields(body, status):
    assert client().post("/", json=body).status_code == status
