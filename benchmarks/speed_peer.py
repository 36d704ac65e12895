"""llama.cpp as the peer that speed.py compares with. It needs `gguf` and `llama-cpp-python`; see docs/speed.md."""

import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from tools.gguf_files import write_model

#: llama.cpp's names for the tensors of Granite's mixture of experts. The first holds both the gates and the ups.
MIXTURE = {"input_linear": ("ffn_gate_exps", "ffn_up_exps"), "output_linear": ("ffn_down_exps",)}
MIXTURE |= {"router.layer": ("ffn_gate_inp",)}


def named_weights(source: Path, layers: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each float32 weight of a checkpoint folder under llama.cpp's name for it."""
    from safetensors import safe_open

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for path in sorted(source.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for stored in file.keys():  # noqa: SIM118
                weight = file.get_tensor(stored).float().numpy()
                if found := re.search(r"(\d+)\.block_sparse_moe\.(.*)\.weight", stored):
                    parts = MIXTURE[found[2]]
                    for part, rows in zip(parts, np.split(weight, len(parts), -2), strict=True):
                        yield f"blk.{found[1]}.{part}.weight", np.ascontiguousarray(rows)
                else:
                    yield names.get_name(stored, [".weight"]), weight


def write_mix(source: Path, target: Path, kind: str) -> None:
    """Write a model in a mix such as Q4_K_M, for which llama.cpp chooses each tensor's type, even the embedding's."""
    dense = target.with_suffix(".dense")
    write_gguf(source, dense, "F16")
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    failed = llama_cpp.llama_model_quantize(bytes(dense), bytes(target), options)
    dense.unlink()
    if failed:
        raise RuntimeError("llama_model_quantize failed")


def write_gguf(source: Path, target: Path, kind: str) -> None:
    """Write a checkpoint folder as a GGUF file for timing. `kind` is a GGML type or the name of a mix."""
    if kind not in gguf.GGMLQuantizationType.__members__:
        write_mix(source, target, kind)
        return
    config = json.loads((source / "config.json").read_text())
    if config["model_type"] not in ("llama", "granitemoe"):
        raise SystemExit(f"The peer is set up for Llama and GraniteMoe, not {config['model_type']}; pass --only.")
    write_model(target, config["model_type"], config, named_weights(source, config["num_hidden_layers"]), kind)


class Peer:
    """Greedy generation through llama.cpp's C interface."""

    def __init__(self, path: Path, threads: int) -> None:
        llama_cpp.llama_backend_init()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.bytes = llama_cpp.llama_model_size(self.model)
        self.threads = threads
        self.context = None
        self.flash = 1

    def start(self, length: int, batch: int) -> None:
        """Make a context for `batch` texts of this length. Flash attention is off and on in turn, call by call."""
        if self.context:
            llama_cpp.llama_free(self.context)
        self.flash = 1 - self.flash
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = length * batch
        options.n_seq_max, options.flash_attn_type = batch, self.flash
        options.n_threads = options.n_threads_batch = self.threads
        self.context = llama_cpp.llama_init_from_model(self.model, options)

    def generate(self, prompts: list[list[int]], new_tokens: int) -> list[float]:
        """Generate greedily, and return the clock's time at the start and after each new token."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.context), True)
        batch = llama_cpp.llama_batch_init(len(prompts) * len(prompts[0]), 0, 1)
        rows = prompts
        done = 0
        times = [time.perf_counter()]
        for _ in range(new_tokens):
            count = len(rows[0])
            batch.n_tokens = len(rows) * count
            for index in range(batch.n_tokens):
                row, column = divmod(index, count)
                batch.token[index], batch.pos[index] = rows[row][column], done + column
                batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = 1, row, column == count - 1
            if llama_cpp.llama_decode(self.context, batch):
                raise RuntimeError("llama_decode failed")
            logits = [llama_cpp.llama_get_logits_ith(self.context, i) for i in range(count - 1, batch.n_tokens, count)]
            rows = [[int(np.ctypeslib.as_array(row, (self.vocabulary,)).argmax())] for row in logits]
            done += count
            times.append(time.perf_counter())
        llama_cpp.llama_batch_free(batch)
        return times
