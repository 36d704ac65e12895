"""Turning a record with images or audio into a row of tensors, with the model's processor."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor, nn

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.batches import ANSWER, TRANSCRIPT, Batch
from hf_quant_plugin.make.data.columns import Chat, Columns, as_chat
from hf_quant_plugin.make.data.media import Kind, Medium, media_in
from hf_quant_plugin.modeling.model_inputs import accepts

_INPUTS: dict[Kind, tuple[str, ...]] = {
    "image": ("pixel_values", "image_patches", "flattened_patches"),
    "audio": ("input_features", "input_values", "audio_values"),
}
_REQUESTS = {"image": "Describe this image.", "audio": "Transcribe this audio."}
_FILE_COLUMN = re.compile("image|img|photo|picture|audio|speech|wav|file|path", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\s*<(image|audio)>\s*")


class MediaEncoder:
    """The encoder of the records that have images or audio for a model.

    `find_processor` is called at the first image or clip. Relative paths start from `folder`, as in `Medium.decode`.
    """

    def __init__(
        self, model: nn.Module, find_processor: Callable[[], Any], folder: Path | None, length: int, columns: Columns
    ) -> None:
        self.model, self.processor, self.folder = model, cache(find_processor), folder
        self.length, self.columns = length, columns
        self.kinds = {kind for kind, names in _INPUTS.items() if any(accepts(model, name) for name in names)}

    def encode(self, record: Any) -> Batch | None:
        """The row of tensors for a record, or None if the record has no image or audio that the model reads."""
        if not self.kinds:
            return None
        found = {name: media for name, media in media_in(record).items() if self._is_input(name, media[0])}
        loose = self._chosen(found)
        if isinstance(record, Mapping) and not found:
            text = self.columns.pick(record)
        elif isinstance(record, Mapping) and "" not in found:
            text = self.columns.pick({name: value for name, value in record.items() if str(name) not in found}, True)
        else:
            text = None if found else record
        chat = as_chat(text)
        in_chat = [medium for turn in chat or () for medium in turn.get("media", ()) if medium.kind in self.kinds]
        if not (loose or in_chat):
            return None
        text = text.strip()[: 4 * self.length] if isinstance(text, str) else ""
        try:
            if accepts(self.model, "input_ids"):
                return self._with_text(self._placed(chat or self._as_chat(loose, text), loose), text)
            return self._alone((loose or in_chat)[0], text)
        except DataError:
            raise
        except (TemplateError, ValueError, TypeError, KeyError, AttributeError, MemoryError) as error:
            cause = str(error)[:300] or type(error).__name__
            raise DataError(
                f"The model's processor refuses the row with the {(loose or in_chat)[0]} ({cause}). Correct the row, "
                "or pass the tensors that the processor makes of it."
            ) from error

    def _is_input(self, column: str, medium: Medium) -> bool:
        """Whether a column's value is an image or a clip for this model, and not text that ends like a file's name."""
        if medium.kind not in self.kinds or not isinstance(text := medium.value, str):
            return medium.kind in self.kinds
        is_meant = _FILE_COLUMN.search(column) or column == self.columns.named or not (column or " " in text)
        return bool(is_meant or (self.folder and os.path.isfile(self.folder / text)))  # noqa: PTH113

    def _chosen(self, found: dict[str, list[Medium]]) -> list[Medium]:
        """The media to use from a record, which are those of one column for each kind.

        Speech data often has both the audio and its file's name.
        """
        named = (self.columns.named or "").strip().lower()
        ranked = sorted(found, key=lambda name: (name.lower() != named, isinstance(found[name][0].value, str)))
        names = {found[name][0].kind: name for name in reversed(ranked)}.values()
        self.columns.used.update(dict.fromkeys(filter(None, names)))
        return [medium for name in names for medium in found[name]]

    def _as_chat(self, media: list[Medium], text: str) -> Chat:
        """A chat about media that came without one.

        A text that ends in a question mark is the user's question, and any other text is the assistant's answer.
        """
        asks = text.endswith("?")
        chat = [{"role": "user", "content": text if asks else _REQUESTS[media[0].kind]}]
        if text and not asks:
            chat.append({"role": "assistant", "content": text})
        return chat

    def _placed(self, chat: Chat, loose: list[Medium]) -> Chat:
        """The chat with the record's media in its placeholders, or else in the user's first message."""
        loose = list(loose)

        def filled(medium: Medium) -> Medium:
            if medium.value is not None:
                return medium
            if (index := next((i for i, other in enumerate(loose) if other.kind == medium.kind), None)) is None:
                raise DataError(f"A chat has a place for an {medium.kind} that its row lacks. Add it in a column.")
            return loose.pop(index)

        turns = [{**t, "media": [filled(m) for m in t.get("media", ()) if m.kind in self.kinds]} for t in chat]
        if not any(turn["media"] for turn in turns):
            next((turn for turn in turns if turn["role"] == "user"), turns[0])["media"] = loose
        return turns

    def _decode(self, medium: Medium) -> Any:
        return medium.decode(self.folder, self._rate())

    def _rate(self) -> int | None:
        processor = self.processor()
        return getattr(getattr(processor, "feature_extractor", processor), "sampling_rate", None)

    def _with_text(self, chat: Chat, text: str) -> Batch:
        """The row for a model that reads text and media together, made with the processor's chat template if it has
        one.
        """
        processor, is_open = self.processor(), chat[-1]["role"] != "assistant"
        texts = [_PLACEHOLDER.sub(" ", turn["content"]).strip()[: 4 * self.length] for turn in chat]
        if not getattr(processor, "chat_template", None):
            media = [medium for turn in chat for medium in turn["media"]]
            marks = "".join(str(getattr(processor, f"{medium.kind}_token", "")) for medium in media)
            given: dict[str, Any] = {"text": [marks + (text or "\n".join(texts))]}
            for medium in media:
                given.setdefault("images" if medium.kind == "image" else "audio", []).append(self._decode(medium))
            return _tensors(processor(**given, return_tensors="pt"))
        messages = []
        for turn, words in zip(chat, texts, strict=True):
            parts = [{"type": medium.kind, medium.kind: self._decode(medium)} for medium in turn["media"]]
            messages.append({"role": turn["role"], "content": [*parts, {"type": "text", "text": words}]})
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": is_open}
        row = _tensors(processor.apply_chat_template(messages, **options))
        return {**row, ANSWER: torch.ones(1, 1)} if is_open else row

    def _alone(self, medium: Medium, text: str) -> Batch:
        """The row for a model whose encoder reads only an image or a clip. `text` becomes the decoder's transcript."""
        processor, value = self.processor(), self._decode(medium)
        if medium.kind == "image":
            row = _tensors(getattr(processor, "image_processor", processor)(value, return_tensors="pt"))
        else:
            extractor = getattr(processor, "feature_extractor", processor)
            row = _tensors(extractor(value, sampling_rate=self._rate(), return_tensors="pt"))
            # Whisper hears only the start of a long clip.
            text = text if len(value) <= getattr(extractor, "n_samples", len(value)) else ""
        if text and accepts(self.model, "decoder_input_ids") and hasattr(processor, "tokenizer"):
            if medium.kind == "audio":
                text = f" {text}"  # Speech models write a space before a transcript's first word.
            ids = processor.tokenizer(text, add_special_tokens=False)["input_ids"]
            row[TRANSCRIPT] = torch.tensor([ids])
        return row


def _tensors(features: Mapping[str, Any]) -> Batch:
    return {name: value for name, value in features.items() if isinstance(value, Tensor)}
