"""Turning the data's records into rows of tensors for a model."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor, nn
from transformers import FeatureExtractionMixin, ImageProcessingMixin, PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tokenizer import text_tokenizer
from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.batches import TEXT_KEYS, Batch, longest_row
from hf_quant_plugin.make.data.columns import Chat, Columns, as_chat
from hf_quant_plugin.make.data.media import media_in
from hf_quant_plugin.make.data.processing import MediaEncoder
from hf_quant_plugin.make.data.records import folder_of, records
from hf_quant_plugin.make.options import Options
from hf_quant_plugin.modeling.model_inputs import accepts

_MEDIA_KEYS = ("pixel_values", "input_features", "input_values", "inputs_embeds", "audio_values", "image_patches")
#: Giving up after this many unusable records in a row keeps an endless stream from hanging a run.
_PATIENCE = 100_000
#: The column is chosen by this many records.
_SAMPLE_RECORDS = 32
#: The fields of 15 January 2026, as `strftime` spells them.
_TEMPLATE_DATE = {"%Y": "2026", "%m": "01", "%d": "15", "%b": "Jan", "%B": "January", "%a": "Thu", "%A": "Thursday"}


def find_tokenizer(given: Any, *sources: CheckpointSource | None) -> Any:
    """The tokenizer or processor that was given or named, or else the first that a source has, or None."""
    if given is None:
        found = (source.tokenizer() for source in sources if source is not None)
        return next((tokenizer for tokenizer in found if tokenizer is not None), None)
    if callable(given) or hasattr(given, "save_pretrained"):
        return given
    try:
        near = next(filter(None, sources), None)
        tokenizer = (near.other(given) if near else CheckpointSource.of(given)).tokenizer()
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"No tokenizer can be loaded from {given!r} ({str(error)[:200]}). Check the name.") from error
    if tokenizer is None:
        raise DataError(f"No tokenizer can be loaded from {given!r}. Check the name.")
    return tokenizer


def render_chat(tokenizer: PreTrainedTokenizerBase, chat: Chat, tools: list[Any] | None = None) -> str:
    """A chat as text in the model's template.

    A template that shows today's date gets a fixed one, so that a run gives the same result and resumes on any day.
    """
    template = tokenizer.get_chat_template(tools=tools)
    if "strftime_now" in template:
        # transformers lets no function into a template, so a macro hides its own.
        filters = "".join(f" | replace({field!r}, {value!r})" for field, value in _TEMPLATE_DATE.items())
        template = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + template
    return tokenizer.apply_chat_template(chat, tools=tools, chat_template=template, tokenize=False)


def reads_pairs(model: nn.Module) -> bool:
    """Whether the model reads two texts at once, as rerankers and question-answering models do."""
    return type(model).__name__.endswith(("ForSequenceClassification", "ForQuestionAnswering"))


def _find_processor(given: Any, source: CheckpointSource | None) -> Any:
    if isinstance(given, ProcessorMixin | FeatureExtractionMixin | ImageProcessingMixin):
        return given
    if source is None or (processor := source.processor()) is None:
        raise DataError(
            "The data has images or audio, but the model has no processor. Name one with --tokenizer (tokenizer=...)."
        )
    return processor


def read_rows(
    model: nn.Module,
    options: Options,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None,
    notes: list[str],
    columns: Columns | None = None,
    source: CheckpointSource | None = None,
) -> list[Batch]:
    """The first `options.rows` usable rows of `options.dataset`, as tensors with a batch dimension.

    The processor for images and audio is `tokenizer` if that is one, and otherwise that of `source`.
    """
    columns = columns or Columns(notes, options.text_column)
    length = longest_row(model, options.length)
    media = MediaEncoder(
        model, partial(_find_processor, tokenizer, source), folder_of(options.dataset), length, columns
    )
    modalities = {*media.kinds, "text"} if accepts(model, "input_ids") else media.kinds
    stream = records(options.dataset, notes, options.seed if options.shuffle else None, modalities)
    sample = list(itertools.islice(stream, min(options.rows, _SAMPLE_RECORDS)))
    if sample:
        columns.examine([record for record in sample if isinstance(record, Mapping)])
    encoder = _Encoder(model, text_tokenizer(tokenizer), media, notes)
    rows = list(itertools.islice(encoder.rows(itertools.chain(sample, stream)), options.rows))
    if encoder.empty and not rows:
        raise DataError(
            f"{''.join(f'{note} ' for note in notes if 'does not read' in note)}"
            f"None of the data's {encoder.empty} rows holds text, a chat or token ids (the last is "
            f"{encoder.last:.80}). Name the column with --text-column (text_column), or call it 'text' or 'messages'."
        )
    if not rows:
        raise DataError("The data has no rows. Give text, chats or token ids, or leave the dataset out.")
    if encoder.empty:
        notes.append(f"Skipped {encoder.empty} empty rows of the data.")
    return rows


class _Encoder:
    """The encoder of records of any form: text, chats, pairs, token ids, and images or audio."""

    def __init__(
        self, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None, media: MediaEncoder, notes: list[str]
    ) -> None:
        self.model, self.tokenizer, self.media, self.notes = model, tokenizer, media, notes
        self.length, self.columns = media.length, media.columns
        self.empty, self.last = 0, ""

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def rows(self, stream: Iterator[Any]) -> Iterator[Batch]:
        """The rows of a stream of records. Records that give no row are counted in `empty`."""
        misses = 0
        for record in stream:
            rows = [row for row in self._encode(record) if all(tensor.numel() for tensor in row.values())]
            yield from rows
            misses = 0 if rows else misses + 1
            if not rows:
                self.empty += 1
                self.last = f"a record of {list(record)}" if isinstance(record, Mapping) else repr(record)
            if misses == _PATIENCE:
                return

    def _encode(self, record: Any) -> list[Batch]:
        if isinstance(record, Mapping):
            has_tensors = any(record.get(key) is not None for key in ("input_ids", *_MEDIA_KEYS))
            if has_tensors and self.columns.named in (None, "input_ids"):
                return self._tensors(record)
        if (row := self.media.encode(record)) is not None:
            return [row]
        if reads_pairs(self.model) and (pair := self.columns.pick_pair(record)):
            return self._pair(pair)
        if any(not isinstance(media[0].value, str) for media in media_in(record).values()):
            self._note(f"The data has images or audio, which {type(self.model).__name__} does not read.")
        if isinstance(record, Mapping):
            record = self.columns.pick(record)
        if chat := as_chat(record):
            return self._chat(chat)
        if isinstance(record, str):
            return self._text(record, special=True)
        if isinstance(record, Tensor | np.ndarray | list | tuple) and len(record):
            return self._tensors({"input_ids": record})
        return []

    def _text(self, text: str, special: bool) -> list[Batch]:
        if not text.strip():
            return []
        return self._tensors({"input_ids": self._tokenize([text], add_special_tokens=special)["input_ids"]})

    def _pair(self, texts: tuple[str, str]) -> list[Batch]:
        encoded = self._tokenize(texts, truncation=True, max_length=self.length)
        return self._tensors(
            {key: ids for key, ids in encoded.items() if key == "input_ids" or accepts(self.model, key)}
        )

    def _tokenize(self, texts: Sequence[str], **options: Any) -> Any:
        if self.tokenizer is None:
            raise DataError(
                "The data is text, but the model has no tokenizer. Pass --tokenizer (tokenizer=...), or token ids."
            )
        # Tokens beyond the cut are not worth making, and lone surrogates cannot be encoded.
        texts = [text[: 64 * self.length + 1024].encode(errors="replace").decode() for text in texts]
        return self.tokenizer(*texts, verbose=False, **options)

    def _chat(self, chat: Chat) -> list[Batch]:
        if not any(turn["content"].strip() for turn in chat):
            return []
        if [turn.pop("media") for turn in chat if "media" in turn]:
            self._note("The chats have images or audio that the model does not read, so only their text was used.")
        if self.tokenizer is None or not getattr(self.tokenizer, "chat_template", None):
            self._note("The tokenizer has no chat template, so chats were joined as plain text.")
            return self._text("\n\n".join(turn["content"] for turn in chat), special=True)
        try:
            return self._text(render_chat(self.tokenizer, chat), special=False)
        except TemplateError as error:
            raise DataError(f"The chat template refuses a chat in the data ({error}). Correct its roles.") from None

    def _tensors(self, record: Mapping[str, Any]) -> list[Batch]:
        """The rows of a record that holds token ids or a processor's tensors, checked and without padding."""
        has_media = any(str(key).startswith(_MEDIA_KEYS) and value is not None for key, value in record.items())
        row, record = {}, self._with_targets(record)
        for key, value in record.items():
            if value is None or isinstance(value, str) or not (key in TEXT_KEYS or (has_media and key != "labels")):
                continue
            try:
                row[key] = torch.as_tensor(value).detach().cpu()
            except (TypeError, ValueError, RuntimeError):
                if key in TEXT_KEYS or key in _MEDIA_KEYS:
                    raise DataError(f"{key} must hold numbers in rows of equal length, not {value!r:.60}.") from None
        for key in ("input_ids", "decoder_input_ids"):
            if key in row and row[key].numel() and (row[key].is_floating_point() or row[key].dim() not in (1, 2)):
                raise DataError(
                    f"{key} must be whole numbers in one or two dimensions, not {row[key].dtype} {row[key].shape}."
                )
        if "input_ids" not in row and not has_media:
            raise DataError(f"input_ids must be a list of token ids, not {record['input_ids']!r:.60}.")
        row = {key: torch.atleast_2d(tensor).long() if key in TEXT_KEYS else tensor for key, tensor in row.items()}
        return [_with_batch_dimension(row)] if has_media else list(self._unpadded(row))

    def _with_targets(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        """The record with `decoder_input_ids` made from its `labels`, for an encoder-decoder.

        In data for fine-tuning, the labels are what the decoder reads one step later.
        """
        config, labels = getattr(self.model, "config", None), record.get("labels")
        start = (
            getattr(config, "decoder_start_token_id", None) if getattr(config, "is_encoder_decoder", False) else None
        )
        if start is None or labels is None or "decoder_input_ids" in record or isinstance(labels, str | int):
            return record
        ids = torch.atleast_2d(torch.as_tensor(labels))
        ids = ids if (ids[:, 0] == start).all() else torch.cat([torch.full_like(ids[:, :1], start), ids], 1)
        # Cutting all rows to the shortest leaves no padding.
        return {**record, "decoder_input_ids": ids[:, : max(int((ids >= 0).sum(1).min()) - 1, 1)][:, : self.length]}

    def _unpadded(self, batch: Batch) -> Iterator[Batch]:
        """The rows of a batch, each without its padding and cut to the longest length allowed."""
        mask = batch.pop("attention_mask", None)
        for index, ids in enumerate(batch["input_ids"]):
            kept = mask[index].bool() if mask is not None and mask[index].shape == ids.shape else slice(None)
            row = {key: t[index] if key == "decoder_input_ids" else t[index][kept] for key, t in batch.items()}
            yield {key: tensor[None, : self.length] for key, tensor in row.items()}


def _with_batch_dimension(row: Batch) -> Batch:
    """The row with a batch dimension added to a lone image, spectrogram or waveform.

    Rows with media are never cut, since that would part the media from their tokens.
    """
    single = {"pixel_values": 3, "input_features": 2, "input_values": 1}
    return {key: tensor[None] if tensor.dim() == single.get(key) else tensor for key, tensor in row.items()}
