"""Finding the text or the chat in a row, whatever the columns are called."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.media import Medium
from hf_quant_plugin.utils.wording import some

Chat = list[dict[str, Any]]

_CHATS = ("messages", "conversations", "conversation", "chat", "chosen")
_TEXTS = ("text", "content", "document", "article", "sentence", "body", "code")
_PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input", "context")
_ANSWERS = ("output", "completion", "response", "answer", "solution")
_CAPTIONS = ("transcript", "transcription", "caption")
KNOWN_COLUMNS = frozenset({"input_ids", *_CAPTIONS, *_CHATS, *_TEXTS, *_PROMPTS, *_ANSWERS})
_PAIRS = (
    ("query", "question", "sentence1", "premise", "anchor", "text1", "text_a", "text"),
    ("passage", "document", "positive", "answer", "sentence2", "hypothesis", "text2", "text_b", "text_pair", "context"),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def as_chat(value: Any) -> Chat | None:
    """The value as a list of messages with `role` and `content`, or None if it is not a chat.

    ShareGPT's `from` and `value` are read too. The images and audio among a message's parts go to its `media`.
    """
    if isinstance(value, str) and value.lstrip().startswith("[{"):  # A table's cell holds a chat as JSON.
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None
    if not (isinstance(value, list | tuple) and value and all(isinstance(turn, Mapping) for turn in value)):
        return None
    chat = []
    for turn in value:
        turn = {str(key).strip().lower(): item for key, item in turn.items() if item is not None}
        role = str(turn.pop("role", None) or turn.pop("from", "")).strip().lower()
        if not role:
            return None
        content = turn.pop("content", None) or turn.pop("value", None) or turn.pop("text", "")
        if isinstance(content, list):
            if media := [m for part in content if isinstance(part, Mapping) and (m := Medium.of_part(part))]:
                turn["media"] = media
            content = "".join(
                str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content
            )
        chat.append({**turn, "role": _ROLES.get(role, role), "content": str(content)})
    return chat


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with its column names stripped and in lower case."""
    return {str(key).strip().lower(): value for key, value in record.items()}


def _is_prose(text: str) -> bool:
    """Whether a text reads like prose, and not like an id, a label or a URL.

    Those have no spaces. Neither has Chinese, but that is not ASCII.
    """
    return len(text[:500].split()) > 1 or not text.isascii()


class Columns:
    """The chooser of the column that holds each record's text.

    It takes the column that the user `named`, or else one with a usual name, or else the one with the longest text.
    """

    def __init__(self, notes: list[str], named: str | None = None) -> None:
        self._notes, self.named = notes, named
        #: The columns that rows were taken from.
        self.used: dict[str, None] = {}
        self._longest: str | None = None
        self._labels: set[str] = set()

    def examine(self, sample: Sequence[Mapping[str, Any]]) -> None:
        """Learn from the first records which columns hold prose.

        A name alone can mislead: `code` may hold programs, or product numbers.
        """
        rows = [_fields(record) for record in sample]
        names = dict.fromkeys(key for row in rows for key in row)
        if self.named is not None and self.named.strip().lower() not in names:
            has = f"Its columns are {some(map(repr, names), 12)}" if names else "It has no columns; leave the name out"
            raise DataError(f"The data has no column {self.named!r}. {has}.")
        texts = {name: [row[name] for row in rows if isinstance(row.get(name), str)] for name in names}
        # A table's ids and dates arrive as strings too.
        lettered = [name for name in names if any(c.isalpha() for text in texts[name] for c in text[:200])]
        prose = [name for name in lettered if 2 * sum(map(_is_prose, texts[name])) >= len(texts[name])]
        self._longest = max(prose or lettered, key=lambda name: sum(map(len, texts[name])), default=None)
        filled = {name for name in _TEXTS[1:] for row in rows if str(row.get(name) or "").strip()}
        self._labels = filled - set(prose) if prose else set()

    def pick_pair(self, record: Any) -> tuple[str, str] | None:
        """The record's query and document, or its two sentences, or None if it has no such pair."""
        if isinstance(record, Mapping) and self.named is None:
            texts = {key: value for key, value in _fields(record).items() if isinstance(value, str) and value.strip()}
            first, second = (next((name for name in names if name in texts), "") for names in _PAIRS)
            return self._take((texts[first], texts[second]), first, second) if first and second else None
        is_pair = isinstance(record, list | tuple) and len(record) == 2 and all(isinstance(t, str) for t in record)
        return (record[0], record[1]) if is_pair else None

    def pick(self, record: Mapping[str, Any], beside_media: bool = False) -> Any:
        """The record's text or chat, or None if it has neither. A column that the user named is returned as it is.

        `beside_media` says that the record also has an image or a clip, so that a caption counts as its text.
        """
        fields = {key: value for key, value in _fields(record).items() if self.named or key not in self._labels}
        if self.named is not None:
            return self._take(fields.get(self.named.strip().lower()), self.named)
        texts = {key: value for key, value in fields.items() if isinstance(value, str) and value.strip()}
        turns = [as_chat(fields.get(key)) for key in ("prompt", "completion")]
        if turns[0] and turns[1]:
            return self._take(turns[0] + turns[1], "prompt", "completion")
        if key := next((key for key in (*_CHATS, *fields) if as_chat(fields.get(key))), None):
            return self._take(as_chat(fields[key]), key)
        text_names = (*_TEXTS, *_CAPTIONS) if beside_media else _TEXTS
        if key := next((key for key in text_names if key in fields), None):
            return self._take(texts.get(key), key)
        prompts, answer = [key for key in _PROMPTS if key in texts], next((k for k in _ANSWERS if k in texts), None)
        if prompts and answer:
            prompt = "\n\n".join(texts[key] for key in prompts)
            chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": texts[answer]}]
            return self._take(chat, *prompts, answer)
        if beside_media:  # The record's other columns are ids, speakers and labels.
            return self._take(texts[prompts[0]], prompts[0]) if prompts else None
        if self._longest is None:
            self.examine([record])
        if self._longest not in texts:
            return None
        if self._longest not in self.used:
            self._notes.append(
                f"The data has no 'text' or 'messages' column; its longest text was used: {self._longest[:30]!r}. "
                "--text-column (text_column) names another."
            )
        return self._take(texts[self._longest], self._longest)

    def _take(self, value: Any, *names: str) -> Any:
        """Return `value`, and note that it came from the columns `names`."""
        if value is not None:
            self.used.update(dict.fromkeys(names))
        return value
