"""A model's chat templates as GGUF metadata."""

import re

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.write.runtimes.llamacpp.side_files import SideFiles


def find_templates(tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None, files: SideFiles) -> dict[str, str]:
    """The chat templates of a tokenizer or a processor, by their names. The main one is named "default".

    Older processors keep theirs in files that the tokenizer does not read. As in llama.cpp's converter,
    chat_template.json gives way to chat_template.jinja, but not to a template in tokenizer_config.json.
    """
    found = getattr(tokenizer, "chat_template", None)
    if "chat_template.jinja" not in files:
        found = files.settings("chat_template.json").get("chat_template") or found
    found = found or files.settings("processor_config.json").get("chat_template") or {}
    if isinstance(found, str):
        return {"default": found}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if not isinstance(found, dict) or not all(isinstance(template, str) for template in found.values()):
        raise files.damaged("The chat template", "it is not text")
    return dict(found)


def add_templates(header: Header, templates: dict[str, str]) -> None:
    """Add chat templates to the header: the default one, each named one, and the list of their names."""
    named = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name != "default"}
    header.add("tokenizer", {"chat_template": templates.get("default"), "chat_templates": sorted(named) or None})
    header.add("tokenizer.chat_template", dict(sorted(named.items())))
