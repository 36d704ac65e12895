"""The benchmarks' texts: three domains to score on, made from what Python comes with, and the general text."""

import hashlib
import importlib
import inspect
import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

ROWS = 4
#: A larger model than the one being scored, so that the chats are not that model's own words.
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_QUESTIONS = (
    "My landlord has not returned my deposit. What can I do? Draft a letter for me.",
    "Plan a week of cheap vegetarian dinners for two, with a shopping list.",
    "I have a job interview tomorrow and I am nervous. How should I prepare tonight?",
    "Why does my laptop get slow after a few hours? Walk me through finding the cause.",
)


def _code() -> list[str]:
    """Passages of source code from the middle of four standard library modules."""
    sources = (
        inspect.getsource(importlib.import_module(name)) for name in ("argparse", "tarfile", "logging", "smtplib")
    )
    return [source[source.index("\n    def ", len(source) // 2) + 1 :][:6000] for source in sources]


def _prose() -> list[str]:
    """Passages from Python's language reference."""
    return [" ".join(topics[name].split())[:6000] for name in ("execmodel", "objects", "import", "specialnames")]


def _chat() -> list[str]:
    """Chats in which `CHAT_MODEL` answers everyday questions."""
    import torch
    from transformers import pipeline

    torch.manual_seed(0)
    writer = pipeline("text-generation", CHAT_MODEL, dtype=torch.float32)
    writer.tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    answers = writer(chats, max_new_tokens=256, do_sample=True, temperature=0.8, batch_size=ROWS)
    return [writer.tokenizer.apply_chat_template(answer[0]["generated_text"], tokenize=False) for answer in answers]


DOMAINS = {"chat": _chat, "code": _code, "prose": _prose}


def short_name(model_name: str) -> str:
    """A model's name without its owner."""
    return model_name.rpartition("/")[2]


def require_same_texts(files: dict[str, Path], folder: Path) -> None:
    """Record in `folder` which text each flag gives, and exit if the results that it keeps come from other texts."""
    record = folder / "texts.json"
    digests = {flag: hashlib.sha256(file.read_bytes()).hexdigest() for flag, file in files.items()}
    if not record.exists():
        folder.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(digests))
    for flag, digest in json.loads(record.read_text()).items():
        if digests[flag] != digest:
            sys.exit(f"The results in {folder} were made with another {flag} text. Pass a new folder as --work.")


def general_file(model_name: str, folder: Path) -> Path:
    """The JSON lines file in `folder` with the rows that the plugin calibrates a model on by default, for the peers."""
    path = folder / f"general-{short_name(model_name)}.jsonl"
    if not path.exists():
        import torch
        from transformers import AutoConfig, AutoModel, AutoTokenizer

        from hf_quant_plugin.make.data.general_text import general_rows
        from hf_quant_plugin.make.options import Options

        tokenizer, options = AutoTokenizer.from_pretrained(model_name), Options()
        with torch.device("meta"):
            model = AutoModel.from_config(AutoConfig.from_pretrained(model_name))
        rows = general_rows(model, tokenizer, options.rows, options.length)
        _write(path, [tokenizer.decode(row["input_ids"][0]) for row in rows])
    return path


def _write(path: Path, texts: list[str]) -> None:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")


def domain_file(name: str, folder: Path) -> Path:
    """The JSON lines file in `folder` with the text of one domain, which is written on first use."""
    path = folder / f"{name}.jsonl"
    if not path.exists():
        _write(path, DOMAINS[name]())
    return path
