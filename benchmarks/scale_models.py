"""The inputs of scale.py: random Llama checkpoints of any depth, token rows for them, and shortened real models."""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, logging

from hf_quant_plugin.write.saving.shard_writer import write_shards

VOCABULARY = 2048


def random_llama(folder: Path, blocks: int, width: int, **sizes: int) -> Path:
    """Write a Llama with random bfloat16 weights to `folder`, one tensor at a time, and return the folder."""
    sizes = {"vocab_size": VOCABULARY, "intermediate_size": 3 * width, "num_attention_heads": width // 64, **sizes}
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"], dtype="bfloat16", num_hidden_layers=blocks, hidden_size=width, **sizes
    )
    with torch.device("meta"):
        layout = LlamaForCausalLM(config).bfloat16().state_dict()
    torch.manual_seed(0)

    def values(like: torch.Tensor) -> torch.Tensor:
        return (torch.ones(like.shape) if like.dim() == 1 else torch.rand(like.shape).sub_(0.5).mul_(0.07)).bfloat16()

    folder.mkdir()
    write_shards(folder, layout, ((name, values(like)) for name, like in layout.items()), 5 * 10**9)
    config.save_pretrained(folder)
    return folder


def llama_8b(folder: Path, blocks: int) -> None:
    """Write some random blocks in the shape of Llama 3.1 8B, with its embedding and head and SmolLM2's tokenizer."""
    sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    random_llama(folder, blocks, 4096, **sizes)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)


def random_rows(path: Path, rows: int, length: int) -> Path:
    """Write rows of random token ids to `path` as JSON lines, and return the path."""
    chance = random.Random(0)
    lines = (json.dumps({"input_ids": chance.choices(range(VOCABULARY), k=length)}) for _ in range(rows))
    path.write_text("\n".join(lines))
    return path


def first_blocks(name: str, folder: Path, blocks: int) -> None:
    """Save the first `blocks` blocks of the model `name` to `folder`, with its tokenizer."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=blocks).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
