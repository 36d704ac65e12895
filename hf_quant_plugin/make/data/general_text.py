"""General text: the calibration text that ships with the package, for runs without a data set and beside a user's.

`general_text.jsonl` holds documents that a language model wrote for this purpose: reference articles, other prose,
code, chats, tool calls, mathematics and other languages. The kinds take turns, so that a few rows have them all.
"""

import json
import random
from collections import deque
from importlib.resources import files
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase

from hf_quant_plugin.make.data.batches import Batch
from hf_quant_plugin.make.data.columns import Chat
from hf_quant_plugin.make.data.rows import render_chat
from hf_quant_plugin.modeling.embeddings import text_config

#: A document is left out if more than this share of its tokens are the tokenizer's unknown token.
_MOST_UNKNOWN = 0.1

#: A record of `general_text.jsonl`. It has a `text`, or `messages` and perhaps `tools`.
_Document = dict[str, Any]


def general_rows(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, count: int, length: int, seed: int | None = None
) -> list[Batch]:
    """Up to `count` rows of general text, of `length` tokens each. With a `seed`, the documents are shuffled.

    Each row starts with another document. No text is used twice, so there are fewer rows once it runs out, and none if
    the tokenizer cannot read it, as that of a protein model cannot.
    """
    lines = files(__package__).joinpath("general_text.jsonl").read_bytes().splitlines()
    if seed is not None:
        random.Random(seed).shuffle(lines)
    # The queue holds the documents, and after them the token ids that were cut off those already used.
    queue: deque[_Document | list[int]] = deque(map(json.loads, lines))
    start, end = _special_tokens(tokenizer)
    room = max(length - len(start) - len(end), 1)
    rows: list[Batch] = []
    while queue and len(rows) < count:
        ids: list[int] = []
        while queue and len(ids) < room:
            # A short document is filled up from the queue's end, which leaves the next documents to start rows.
            piece = queue.pop() if ids else queue.popleft()
            ids += piece if isinstance(piece, list) else _token_ids(piece, model, tokenizer, start)
        if len(ids) > room:
            queue.append(ids[room:])
        if ids:
            rows.append({"input_ids": torch.tensor([[*start, *ids[:room], *end][:length]])})
    return rows


def _special_tokens(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """The ids that the tokenizer puts before a text, and those that it puts after it."""
    plain, marked = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next((i for i in range(len(marked)) if marked[i : i + len(plain)] == plain), 0)
    return marked[:start], marked[start + len(plain) :]


def _token_ids(
    document: _Document, model: nn.Module, tokenizer: PreTrainedTokenizerBase, start: list[int]
) -> list[int]:
    """The ids of a document without the tokens `start`, or none if the tokenizer or the model lacks its tokens."""
    text = document.get("text") or _chat_text(document["messages"], document.get("tools"), tokenizer)
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    size = getattr(text_config(model), "vocab_size", None)
    if ids.count(tokenizer.unk_token_id) > _MOST_UNKNOWN * len(ids) or (size and max(ids, default=0) >= size):
        return []
    return ids[len(start) :] if ids[: len(start)] == start else ids


def _chat_text(chat: Chat, tools: list[Any] | None, tokenizer: PreTrainedTokenizerBase) -> str:
    """A chat in the model's template, or as plain text if the model has no template that takes this chat."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    if tools and "tool_calls" not in template:
        chat, tools = _with_calls_as_text(chat, tools), None
    if template:
        try:
            return render_chat(tokenizer, chat, tools)
        except Exception:  # A template is a program of the model's, and refuses a system message in its own way.
            chat = _with_calls_as_text(chat, tools) if tools else chat
    return "\n\n".join(f"{turn['role'].capitalize()}: {turn['content']}" for turn in chat)


def _with_calls_as_text(chat: Chat, tools: list[Any]) -> Chat:
    """A chat in which the tools, their calls and their results are JSON in ordinary messages."""
    turns = []
    for turn in chat:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ())]
        turns.append({"role": turn["role"].replace("tool", "user"), "content": turn["content"] + "\n".join(calls)})
    turns[0]["content"] = f"Tools: {json.dumps(tools, ensure_ascii=False)}\n\n{turns[0]['content']}"
    return turns
