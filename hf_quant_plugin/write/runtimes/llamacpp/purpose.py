"""What a model is for, as a GGUF file says it: writing text, embedding it, or reranking documents.

Embedders and rerankers often have the class of a language model, and only the files beside their weights tell them
apart. llama.cpp can pool the last hidden states and apply a rank head. Any other step after the model is refused.
"""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_quant_plugin.checkpoint.auxiliary import CARD
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.provenance import find_base
from hf_quant_plugin.checkpoint.sentence_modules import MODULES_FILE, parse_modules, pooling_modes
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.write.runtimes.llamacpp.side_files import SideFiles

#: llama.cpp's `pooling_type`, by the name of the mode in sentence-transformers.
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_RANK = 4
_TRANSFORMER_CONFIG = "sentence_bert_config.json"
#: llama.cpp puts the two texts of a pair in the place of these marks.
_QUERY, _DOCUMENT = "{query}", "{document}"
_QWEN3_RERANKER = "qwen3-reranker"
#: The prompt that Qwen3-Reranker was trained on, with its default instruction.
_QWEN3_RERANKER_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    f"<Query>: {_QUERY}\n<Document>: {_DOCUMENT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def _refuse(cause: str) -> UnsupportedError:
    """The error for a step after the model that llama.cpp cannot reproduce."""
    return UnsupportedError(f"llama.cpp would run another model: {cause:.400}. Write a folder instead of a GGUF file.")


def add_purpose(
    header: Header, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, files: SideFiles
) -> dict[str, str]:
    """Add an embedder's pooling or a reranker's rank head to the header, and return the prompt templates for it."""
    steps = _steps_after_the_model(files)
    has_head = model.get_output_embeddings() is not None
    match steps:
        case [("Pooling", config)] | [("Pooling", config), ("Normalize", _)]:
            _add_pooling(header, _module_settings(files, config))
            _note_what_the_caller_must_do(header, files, normalizes=len(steps) == 2)
        case [("LogitScore", config)] if has_head:
            settings = _module_settings(files, config)
            _add_rank_head(header, model, settings.get("true_token_id"), settings.get("false_token_id"))
            return {"rerank": _pair_prompt(tokenizer, files)}
        case [_, *_]:
            raise _refuse(
                f"{MODULES_FILE} has {', '.join(kind for kind, _ in steps)} after the model, but llama.cpp has only "
                "Pooling, with or without Normalize, and LogitScore"
            )
        case [] if (mode := files.settings("embedding_config.json").get("pooling")) is not None:
            _add_pooling(header, {"pooling_mode": "lasttoken" if mode == "last_token" else mode})
        case [] if not has_head:
            raise _refuse(f"{type(model).__name__} has no head, and no {MODULES_FILE} beside it names a pooling")
        case [] if header.architecture == "qwen3" and files.source and _is_qwen3_reranker(files.source):
            vocabulary = tokenizer.get_vocab() if tokenizer is not None else {}
            # No row has the index -1, so a missing token is refused.
            _add_rank_head(header, model, vocabulary.get("yes", -1), vocabulary.get("no", -1))
            header.notes.append("By its name or its card, the model is Qwen3-Reranker, so the file has a rank head.")
            return {"rerank": _QWEN3_RERANKER_PROMPT}
    return {}


def _steps_after_the_model(files: SideFiles) -> list[tuple[str, str]]:
    """The class and the config file of each module of sentence-transformers that follows the transformer."""
    if MODULES_FILE not in files:
        if files.source is not None and files.source.file(MODULES_FILE) is not None:
            raise files.damaged(MODULES_FILE, "it is a link that leads out of the folder")
        return []
    modules = parse_modules(files[MODULES_FILE])
    if custom := [module.type for module in modules if module.is_custom]:
        raise _refuse(f"{MODULES_FILE} has the module {custom[0]}, which is code of the model's own")
    steps = [(module.class_name, PurePosixPath(module.path, "config.json").as_posix()) for module in modules]
    if not steps or steps[0][0] != "Transformer":
        raise _refuse(f"{MODULES_FILE} does not start with a Transformer module")
    settings = files.settings(_TRANSFORMER_CONFIG)
    for key in ("do_lower_case", "config_args", "config_kwargs"):
        if settings.get(key):
            raise _refuse(f"{_TRANSFORMER_CONFIG} has {key} = {settings[key]!r}, which a GGUF file does not take")
    # Dropout does nothing outside training.
    return [step for step in steps[1:] if step[0] != "Dropout"]


def _module_settings(files: SideFiles, config: str) -> dict[str, Any]:
    if config not in files:
        raise files.damaged(config, f"{MODULES_FILE} names it, but it is missing")
    return files.settings(config)


def _add_pooling(header: Header, settings: dict[str, Any]) -> None:
    modes = pooling_modes(settings)
    if len(modes) > 1 or modes[0] not in _POOLING_TYPES:
        raise _refuse(f"its pooling is {' with '.join(modes)}, but llama.cpp has one of {', '.join(_POOLING_TYPES)}")
    if not settings.get("include_prompt", True) and modes != ["lasttoken"]:
        raise _refuse("its pooling has include_prompt = false, but llama.cpp pools over the prompt too")
    header.task = "embedding"
    header.add(header.architecture, {"pooling_type": _POOLING_TYPES[modes[0]]})


def _note_what_the_caller_must_do(header: Header, files: SideFiles, normalizes: bool) -> None:
    """Report the steps around an embedder that llama.cpp leaves to its caller, since no key of the file holds them."""
    if not normalizes:
        header.notes.append(
            "The model does not normalize its embeddings. llama.cpp's programs do, unless `embd_normalize` is -1."
        )
    if prompt := _default_prompt(files):
        header.notes.append(f"sentence-transformers puts {prompt!r:.200} before each text; do the same for llama.cpp.")
    if _message_settings(files) is not None:
        header.notes.append("sentence-transformers puts each text in the chat template; do the same for llama.cpp.")
    if width := files.settings("config_sentence_transformers.json").get("truncate_dim"):
        header.notes.append(f"sentence-transformers keeps the first {width!r:.20} values; llama.cpp gives them all.")


def _default_prompt(files: SideFiles) -> str | None:
    """The prompt that sentence-transformers puts before each text by default, if there is one."""
    settings = files.settings("config_sentence_transformers.json")
    prompts = settings.get("prompts")
    return prompts.get(str(settings.get("default_prompt_name"))) if isinstance(prompts, dict) else None


def _message_settings(files: SideFiles) -> Any:
    """The settings by which sentence-transformers turns texts into chat messages, or None if it does not."""
    modalities = files.settings(_TRANSFORMER_CONFIG).get("modality_config")
    return modalities.get("message") if isinstance(modalities, dict) else None


def _add_rank_head(header: Header, model: PreTrainedModel, relevant: int | None, irrelevant: int | None) -> None:
    """Give the header a rank head that consists of the head's rows for the two answer tokens.

    llama.cpp's score is the softmax of the two tokens' logits, which is the sigmoid of their difference.
    """
    if header.architecture != "qwen3" or not header.generates:
        raise _refuse("it is a reranker, but llama.cpp has a rank head only for a causal Qwen3")
    rows = range(model.config.get_text_config().vocab_size)
    if relevant not in rows or not (irrelevant is None or irrelevant in rows):
        raise _refuse('it is a reranker, but its vocabulary lacks the tokens that stand for "yes" and "no"')
    header.task = "reranking"
    header.rank_tokens = (relevant, irrelevant)
    header.add(header.architecture, {"pooling_type": _RANK, "classifier.output_labels": ["yes", "no"]})


def _pair_prompt(tokenizer: PreTrainedTokenizerBase | None, files: SideFiles) -> str:
    """The prompt that a CrossEncoder makes of a query and a document, with llama.cpp's marks in their places."""
    settings = _message_settings(files)
    if tokenizer is None or not isinstance(settings, dict):
        raise _refuse("it is a reranker, but has no chat template that makes a prompt of a query and a document")

    def render(query: str, document: str) -> str:
        turns = {"system": _default_prompt(files), "query": query, "document": document}
        is_structured = settings.get("format") == "structured"
        messages: list[Any] = [
            {"role": role, "content": [{"type": "text", "text": text}] if is_structured else text}
            for role, text in turns.items()
            if text
        ]
        options = (files.settings(_TRANSFORMER_CONFIG).get("processing_kwargs") or {}).get("chat_template") or {}
        return str(tokenizer.apply_chat_template(messages, **{**options, "tokenize": False}))

    try:
        prompt, example = render(_QUERY, _DOCUMENT), render("Which Query?", "That Document.")
    except Exception as error:  # A template can raise anything.
        raise _refuse(f"it is a reranker, but its chat template fails on a query and a document ({error})") from None
    filled = prompt.replace(_QUERY, "Which Query?").replace(_DOCUMENT, "That Document.")
    if _QUERY not in prompt or _DOCUMENT not in prompt or filled != example:
        raise _refuse("it is a reranker, but its chat template changes or drops the query or the document")
    return prompt


def _is_qwen3_reranker(source: CheckpointSource) -> bool:
    """Whether the checkpoint, or the one that it was quantized or adapted from, is named Qwen3-Reranker.

    Its first releases have no other mark, so llama.cpp's converter goes by the name and the card too.
    """
    relatives = [source, source.fallback]
    with suppress(OSError, HfQuantError):
        if source.is_quantized and (base := find_base(source)) is not None:
            relatives += [base, base.fallback]
    for relative in filter(None, relatives):
        marks = [relative.hub_id or Path(relative.name).resolve().name, relative.subfolder]
        if any(_QWEN3_RERANKER in mark.lower() for mark in marks):
            return True
        # The base may be out of reach by now.
        with suppress(OSError, HfQuantError):
            card = relative.file(CARD)
            if card is not None and f"# {_QWEN3_RERANKER}" in card.read_text("utf-8", "replace").lower():
                return True
    return False
