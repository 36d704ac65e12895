"""llama.cpp as the peer of speed.py. It needs the packages `gguf` and `llama-cpp-python`; see docs/speed.md."""

import json
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


def write_gguf(source: Path, target: Path, kind: str) -> None:
    """A Llama with 16-bit embeddings and head, as in our checkpoints. It is for timing, and has no tokenizer."""
    from safetensors import safe_open

    config = json.loads((source / "config.json").read_text())
    if config["model_type"] != "llama":
        raise SystemExit(f"The peer is set up for Llama models, not {config['model_type']}; pass --only.")
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for path in sorted(source.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for stored in file.keys():  # noqa: SIM118
                name, weight = names.get_name(stored, [".weight"]), file.get_tensor(stored).float().numpy()
                grid = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else kind if "blk" in name else "F16"]
                writer.add_tensor(name, gguf.quantize(weight, grid), raw_dtype=grid)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Peer:
    """Greedy generation through llama.cpp's C interface."""

    def __init__(self, path: Path, threads: int, length: int) -> None:
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.bytes = llama_cpp.llama_model_size(self.model)
        #: Without and with flash attention. They take turns.
        self.contexts = []
        for flash in (0, 1):
            options = llama_cpp.llama_context_default_params()
            options.n_ctx, options.flash_attn_type = length, flash
            options.n_threads = options.n_threads_batch = threads
            self.contexts.append(llama_cpp.llama_init_from_model(self.model, options))

    def generate(self, prompt: list[int], new_tokens: int) -> list[float]:
        """The time of the start and of each new token."""
        context, tokens = self.contexts[0], prompt
        if new_tokens > 2:  # not a warm-up
            self.contexts.reverse()
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
        times = [time.perf_counter()]
        for _ in range(new_tokens):
            array = (llama_cpp.llama_token * len(tokens))(*tokens)
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(array, len(tokens))):
                raise RuntimeError("llama_decode failed")
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (self.vocabulary,))
            tokens = [int(logits.argmax())]
            times.append(time.perf_counter())
        return times
