"""Opening a GGUF file in llama.cpp, for the tests that `make test-gguf` runs."""

import ctypes

import gguf
import llama_cpp
import numpy as np
import torch
from support import models

#: The relative error of a result. llama.cpp rounds the inputs of a quantized layer to 8 bits.
FLOAT_LIMIT, ROUNDING_LIMIT = 2e-3, 0.06


def open_file(path, **more):
    exact_cache = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    threads = {"n_threads": 1, "n_threads_batch": 1}
    # The binding's own defaults would replace those of the file.
    more |= {"yarn_beta_fast": -1.0, "yarn_beta_slow": -1.0}
    return llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **exact_cache, **threads, **more)


def assert_same_tokens(runner, tokenizer, texts):
    for text in texts:
        assert runner.tokenize(text.encode(), special=True) == tokenizer(text).input_ids, repr(text)


def distances(path, model, ids):
    """The relative error of each position's logits in llama.cpp. The last few tokens go singly, as in generation."""
    runner, tokens = open_file(path), ids[0].tolist()
    for part in (tokens[:-3], *([token] for token in tokens[-3:])):
        runner.eval(part)
    expected = models.logits(model, ids)[0]
    return (torch.from_numpy(np.array(runner.scores[: len(tokens)])) - expected).norm(dim=-1) / expected.norm(dim=-1)


def quantized(path, name, pure=False):
    """The file that llama.cpp's own quantizer makes in the type or mix of this name, with even importances."""
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.pure, settings.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name}"), pure, 1
    # Each expert has importances of its own.
    sizes = {t.name: int(t.shape[0] * np.prod(t.shape[2:])) for t in gguf.GGUFReader(path).tensors}
    ones = (ctypes.c_float * max(sizes.values()))(*[1] * max(sizes.values()))
    entry = llama_cpp.llama_model_imatrix_data
    settings.imatrix = (entry * (len(sizes) + 1))(*(entry(key.encode(), ones, size) for key, size in sizes.items()))
    result = path.with_stem(f"{path.stem}-{name}")
    assert llama_cpp.llama_model_quantize(bytes(path), bytes(result), ctypes.byref(settings)) == 0
    return result
