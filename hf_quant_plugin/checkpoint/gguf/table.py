"""The table of the architectures that are written as GGUF and loaded from it, and their configs in both directions."""

import copy
import re

from transformers import PreTrainedModel

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Fields
from hf_quant_plugin.checkpoint.gguf.families import gemma, gpt, granite, llama, qwen
from hf_quant_plugin.checkpoint.gguf.header import Header
from hf_quant_plugin.checkpoint.gguf.metadata import Metadata, damaged
from hf_quant_plugin.errors import UnsupportedError

#: The first row that suits a model writes it, and the first that suits a file loads it.
ARCHITECTURES = (*llama.ROWS, *qwen.ROWS, *gemma.ROWS, *granite.ROWS, *gpt.ROWS)
CLASSES = tuple(dict.fromkeys(name for row in ARCHITECTURES for name in row.classes))
EMBEDDING, HEAD = "token_embd.weight", "output.weight"


def architecture_of(model: PreTrainedModel) -> Architecture:
    """The row of ARCHITECTURES for a model. A model without a row is refused.

    An embedder may be saved without its head, and then takes the row of the whole model.
    """
    name = type(model).__name__
    whole = name if name in CLASSES else re.sub("(Text)?Model$", "ForCausalLM", name)
    if whole not in CLASSES:
        raise UnsupportedError(f"{name} cannot be written as GGUF. These can: {', '.join(CLASSES)}.")
    config = model.config.get_text_config()
    row = next((row for row in ARCHITECTURES if whole in row.classes and row.writes(config)), None)
    if row is None:
        raise UnsupportedError(f"{name} cannot be written as GGUF if its language model is a {config.model_type}.")
    return row


def describe(model: PreTrainedModel) -> Header:
    """A new header with the settings of a model, which may be on the meta device.

    A setting that llama.cpp would run differently is refused.
    """
    row = architecture_of(model)
    config = model.config.get_text_config()
    is_part = config is not model.config
    if is_part and getattr(model.config, "is_causal", None) is False:
        config = copy.deepcopy(config)
        config.is_causal = False
    header = Header(row.name)
    header.add(row.name, {"vocab_size": config.vocab_size})
    for setting in row.settings:
        setting.write(config, header)
    if is_part:
        header.notes.append("The file holds the language model alone, and takes no images.")
    return header


def architecture_for(metadata: Metadata) -> Architecture | None:
    """The row of ARCHITECTURES that loads a file, or None if there is none."""
    return next((row for row in ARCHITECTURES if row.name == metadata.architecture and row.reads(metadata)), None)


def config_fields(row: Architecture, metadata: Metadata) -> Fields:
    """The fields of the config of the model that llama.cpp runs for a file, apart from its special tokens."""
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        raise metadata.unsupported("weights that expect a Hadamard transform of their inputs")
    if len(metadata.shapes.get(EMBEDDING, ())) != 2:
        raise damaged(metadata.name, f"{EMBEDDING} is missing, or is no matrix")
    fields: Fields = {"vocab_size": metadata.shapes[EMBEDDING][0], "tie_word_embeddings": HEAD not in metadata.shapes}
    for setting in row.settings:
        setting.read(metadata, fields)
    return fields
