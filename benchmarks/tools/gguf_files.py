"""Writing a dense model as a GGUF file with the `gguf` package alone, for the benchmarks that run llama.cpp's tools.

The plugin's own writer is not used, so that the peer owes nothing to the plugin. These files have no tokenizer, and
keep the rows of the query and key projections in transformers' order. They serve for timing and for rounding weights.
"""

from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np


def write_model(
    path: Path, architecture: str, config: dict, weights: Iterable[tuple[str, np.ndarray]], kind: str
) -> None:
    """Write float32 `weights`, under llama.cpp's names, with the blocks' matrices in the GGML type `kind`.

    The embedding and the head become float16, as the plugin's presets leave them dense. Norms and routers are float32.
    """
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    _add_settings(writer, config)
    for name, weight in weights:
        if weight.ndim == 1 or "ffn_gate_inp" in name:
            grid = gguf.GGMLQuantizationType.F32
        elif "blk" in name:
            grid = gguf.GGMLQuantizationType[kind]
        else:
            grid = gguf.GGMLQuantizationType.F16
        writer.add_tensor(name, gguf.quantize(weight, grid), raw_dtype=grid)
    finish(writer)


def finish(writer: gguf.GGUFWriter) -> None:
    """Write all that has been added to a writer, and close its file."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
