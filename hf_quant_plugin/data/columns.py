"""Finding the rows of a table, and the text or the chat in a row, whatever the columns are called."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

Chat = list[dict[str, Any]]

_CHATS = ("messages", "conversations", "conversation", "chat", "chosen")
_TEXTS = ("text", "content", "document", "article", "sentence", "body", "code")
_PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input", "context")
_ANSWERS = ("output", "completion", "response", "answer", "solution")
KNOWN_COLUMNS = frozenset({"input_ids", *_CHATS, *_TEXTS, *_PROMPTS, *_ANSWERS})
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def rows_of(data: Mapping[str, Any]) -> Any:
    """The rows in a mapping: the splits of a data set, columns of equal length, or one batch of tensors."""
    if data and all(isinstance(value, Tensor) for value in data.values()):
        return [data]
    if splits := [name for name in data if str(name).startswith(("train", "calib"))]:
        return data[splits[0]]
    columns = {key: value for key, value in data.items() if isinstance(value, list)}
    if columns and len(set(map(len, columns.values()))) == 1 and not KNOWN_COLUMNS.isdisjoint(columns):
        first = next(iter(columns.values()))
        is_one_chat = bool(first) and isinstance(first[0], Mapping) and len(columns) == 1
        return (
            [data]
            if is_one_chat
            else [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        )
    lists = [value for value in data.values() if isinstance(value, Iterable) and not isinstance(value, str | Mapping)]
    return lists[0] if lists and KNOWN_COLUMNS.isdisjoint(data) else [data]


def as_chat(value: Any) -> Chat | None:
    """Messages with `role` and `content`, from these or from ShareGPT's `from` and `value`."""
    if isinstance(value, str) and value.lstrip().startswith("[{"):  # a chat in a table's cell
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
            content = "".join(
                str(part.get("text") or "") if isinstance(part, Mapping) else str(part) for part in content
            )
        chat.append({**turn, "role": _ROLES.get(role, role), "content": str(content)})
    return chat


class Columns:
    """Picks by name. Failing that it takes the first record's longest text, keeps to that column, and says so."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._guess: str | None = None

    def pick(self, record: Mapping[str, Any]) -> str | Chat | None:
        fields = {str(key).strip().lower(): value for key, value in record.items()}
        texts = {key: value for key, value in fields.items() if isinstance(value, str) and value.strip()}
        turns = [as_chat(fields.get(key)) for key in ("prompt", "completion")]
        if turns[0] and turns[1]:
            return turns[0] + turns[1]
        if chat := next(filter(None, (as_chat(fields.get(key)) for key in (*_CHATS, *fields))), None):
            return chat
        if key := next((key for key in _TEXTS if key in fields), None):
            return texts.get(key)
        prompt = "\n\n".join(texts[key] for key in _PROMPTS if key in texts)
        answer = next((texts[key] for key in _ANSWERS if key in texts), None)
        if prompt and answer:
            return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        # A table's ids and dates arrive as strings too.
        if self._guess is None and (worded := [key for key, text in texts.items() if any(map(str.isalpha, text))]):
            self._guess = max(worded, key=lambda key: len(texts[key]))
            self._notes.append(
                f"The data has no 'text' or 'messages' column; its longest text was used: {self._guess[:30]!r}."
            )
        return texts.get(self._guess or "")
