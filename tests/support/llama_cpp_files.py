"""Opening a GGUF file in llama.cpp, for the tests that `make test-gguf` runs."""

import llama_cpp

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
