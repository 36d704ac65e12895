"""Refusing the requests that would make the server open a file or an address."""

import base64
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from transformers import GenerationConfig

from hf_quant_plugin.errors import HfQuantError

_MEDIA_TYPE = re.compile("image|audio|video")
#: The keys under which a part of a message holds its image, audio or video, or says where that is.
_MEDIA_KEY = re.compile("image|audio|video|url|path|base64|data")
#: Media that a request holds inline, as a data: URL or as bare base64.
_INLINE = re.compile(r"data:([\w.+-]+/[\w.+-]+)?[;,].*|[A-Za-z0-9+/\r\n]*={0,2}\s*", re.DOTALL)
#: No path is longer than this.
_LONGEST_PATH = 4096


@dataclass(frozen=True)
class MediaPolicy:
    """The files and addresses that a request may name, besides the media that it holds inline."""

    #: The folder whose files requests may name.
    folder: Path | None = None
    #: Whether requests may name http and https addresses.
    urls: bool = False

    def check_request(self, body: Any) -> None:
        """Raise HfQuantError if the JSON body of a request names something that the server must not open."""
        for reference in _media_references(body):
            if not _INLINE.fullmatch(reference) or _exists(reference):
                self._check_reference(reference)
        if isinstance(body, dict):
            self._check_template_arguments(body.get("chat_template_kwargs"))
            _check_generation_config(body.get("generation_config"))

    def check_upload(self, content: bytes) -> None:
        """Raise if an uploaded file would be taken for the path of a file that the server must not open.

        transformers spells an upload in base64, and opens any file that has that text as its path.
        """
        if len(content) <= _LONGEST_PATH and _exists(reference := base64.b64encode(content).decode()):
            self._check_reference(reference)

    def _check_template_arguments(self, arguments: Any) -> None:
        """Raise if the chat template's arguments replace the template, or name a forbidden file or address.

        Arguments that the template does not know go on to the processor, which opens paths and addresses.
        """
        if isinstance(arguments, dict) and "chat_template" in arguments:
            raise HfQuantError("A request cannot replace the chat template; leave chat_template out.")
        for text in _strings(arguments):
            if text.startswith(("http://", "https://", "//")) or os.path.isfile(text):  # noqa: PTH113
                self._check_reference(text)

    def _check_reference(self, reference: str) -> None:
        """Raise unless the policy lets a request name this path or address."""
        if reference.startswith(("http://", "https://")):
            if not self.urls:
                raise HfQuantError(
                    "The server fetches no address that a request names. Send the media inline, as a data: URL, or "
                    "start the server with --media-urls."
                )
        elif not self._is_in_folder(reference):
            raise HfQuantError(
                "The server opens no file that a request names. Send the media inline, as a data: URL, or start the "
                "server with a --media-folder that holds the file."
            )

    def _is_in_folder(self, reference: str) -> bool:
        # Video decoders read a leading // as the start of an address.
        if self.folder is None or reference.startswith("//") or not os.path.isfile(reference):  # noqa: PTH113
            return False
        return Path(reference).resolve().is_relative_to(self.folder.resolve())


class RequestGuard:
    """ASGI middleware that answers 400 to a request which `policy` refuses, before the server's handlers see it.

    `aliases` maps other names by which a request may call the model to the one name that the server knows.
    """

    def __init__(self, app: ASGIApp, policy: MediaPolicy, aliases: Mapping[str, str] | None = None) -> None:
        self.app = app
        self.aliases = aliases or {}
        self.policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            body = await request.body()
            body = await self._checked(request, body)
        except ClientDisconnect:
            return None
        except HfQuantError as error:
            return await JSONResponse({"detail": str(error)}, 400)(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, receive_again, send)

    async def _checked(self, request: Request, body: bytes) -> bytes:
        """The body to pass on, unless the policy refuses the request."""
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            async with request.form() as form:
                for _, value in form.multi_items():
                    if isinstance(value, UploadFile):
                        self.policy.check_upload(await value.read(_LONGEST_PATH + 1))
        elif body:
            try:
                self.policy.check_request(fields := json.loads(body))
            except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
                raise HfQuantError(f"The request is not valid JSON ({error!s:.200}).") from None
            if isinstance(fields, dict) and (name := self.aliases.get(str(fields.get("model")))):
                return json.dumps(fields | {"model": name}).encode()
        return body


def _exists(path: str) -> bool:
    return os.path.exists(path)  # noqa: PTH110 (unlike Path, this takes text that cannot be a path)


def _strings(value: Any) -> Iterator[str]:
    """Every string among the values of a piece of JSON, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)


def _media_references(value: Any, in_part: bool = False) -> Iterator[str]:
    """Every text in a request that holds an image, audio or a video, or that says where one is."""
    if isinstance(value, list):
        for item in value:
            yield from _media_references(item, in_part)
    elif isinstance(value, dict):
        is_part = in_part or (isinstance(value.get("type"), str) and bool(_MEDIA_TYPE.search(value["type"])))
        for key, item in value.items():
            holds_media = key == "data_base64" or (is_part and bool(_MEDIA_KEY.search(key)))
            yield from _media_references(item, holds_media)
    elif isinstance(value, str) and in_part:
        yield value


def _check_generation_config(text: Any) -> None:
    """Raise if a request's `generation_config` has a key that is no generation setting.

    The keys become arguments of `generate`, of which `custom_generate` would fetch a repository.
    """
    settings = json.loads(text) if isinstance(text, str) else None
    if isinstance(settings, dict) and (unknown := settings.keys() - GenerationConfig().to_dict().keys()):
        raise HfQuantError(f"generation_config has {min(unknown)!r:.60}, which is no generation setting; leave it out.")
