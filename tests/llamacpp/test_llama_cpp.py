"""Our GGUF files in llama.cpp itself, against transformers on the checkpoint. Run by `make test-gguf`."""

import json

import llama_cpp
import pytest
import tokenizers
import torch
import transformers as tf
from support import exports, models, packing
from support.exports import ALL_FAMILIES, AWKWARD, BYTE_LEVEL, FAMILIES, SENTENCEPIECE, export, pack, saved, tiny
from support.llama_cpp_files import FLOAT_LIMIT, ROUNDING_LIMIT, assert_same_tokens, distances, open_file

from hf_quant_plugin import HfQuantConfig, load
from hf_quant_plugin.formats.presets import PRESETS

IDS = models.tokens(1, 48)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCHEMES = {
    "int3": packing.int_scheme(3, 32),
    "int4_asymmetric": packing.int_scheme(4, 64, symmetric=False),
    "int5": packing.int_scheme(5, 32),
    **{name: PRESETS[name] for name in ("W8A8", "MXFP4A16", "MXFP6A16", "NVFP4A16")},
}


def distance(folder, ids=IDS):
    """That of the median position, since rounding sends a few tokens to other experts; and that of the worst one."""
    model = load(
        folder, dtype=torch.float32, quantization_config=HfQuantConfig("reference", quantize_activations=False)
    )
    by_position = distances(export(folder).path, model, ids)
    return by_position.median().item(), by_position.max().item()


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_a_float32_model_has_the_same_logits(family, tmp_path):
    assert distance(saved(tmp_path / "model", tiny(family), exports.tokenizer("gpt-2")))[1] < FLOAT_LIMIT


@pytest.mark.parametrize("scheme", [exports.Q4_0, PRESETS["NVFP4A16"]], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_has_the_same_logits_up_to_rounded_activations(family, scheme, tmp_path):
    if family == "gemma4" and scheme is not exports.Q4_0:
        pytest.skip("llama.cpp has no global scale for the layers that read each block's own inputs.")
    model = pack(tiny(family, torch.bfloat16), scheme, table=packing.int_scheme(5, 32))
    assert distance(saved(tmp_path / "model", model, exports.tokenizer("gpt-2")))[0] < ROUNDING_LIMIT


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_block_type_gives_the_same_logits(scheme, tmp_path):
    model = packing.pack(tiny("llama", torch.float16), SCHEMES[scheme], ignore=())
    assert distance(saved(tmp_path / "model", model, exports.tokenizer("gpt-2")))[1] < ROUNDING_LIMIT


@pytest.mark.parametrize("kind", [*BYTE_LEVEL, *SENTENCEPIECE])
def test_awkward_text_has_the_same_tokens(kind, tmp_path):
    model = tiny("llama")
    model.generation_config.eos_token_id = [2, 5]
    folder = saved(tmp_path / "model", model, exports.tokenizer(kind))
    file, tokenizer = export(folder), tf.AutoTokenizer.from_pretrained(folder)
    runner = open_file(file.path, vocab_only=True)
    chats = ["<|turn|>user\nHi  <think> \n so<|stop|>\n<|turn|>", "a</s> b<s> c"]
    if kind == "metaspace":
        assert any("space" in note for note in file.notes)
        return assert_same_tokens(runner, tokenizer, [text for text in AWKWARD if not text.startswith(" ")])
    texts = [*AWKWARD, *chats]
    if kind in ("deepseek-coder", "deepseek-llm"):
        (note,) = file.notes
        assert "U+3000" in note
        texts = [text.replace("\u3000", " ") for text in texts]
    else:
        assert not file.notes
    assert_same_tokens(runner, tokenizer, texts)
    if kind in (*BYTE_LEVEL, "gemma"):
        for text in [*AWKWARD, *chats]:
            ids = tokenizer(text, add_special_tokens=False).input_ids
            assert runner.detokenize(ids, special=True).decode() == text
    vocabulary = llama_cpp.llama_model_get_vocab(runner.model)
    assert [index for index in range(1024) if llama_cpp.llama_vocab_is_eog(vocabulary, index)] == [2, 3, 5]
    assert runner.metadata["tokenizer.chat_template"] == exports.CHAT
    return None


def test_gemma_4_has_its_own_tokenizer_with_the_same_tokens(tmp_path):
    def without_merges_across_lines(backend):
        model = json.loads(backend.to_str())["model"]
        merges = [(a, b) for a, b in model["merges"] if "\n" not in a + b or not (a + b).strip("\n")]
        backend.model = tokenizers.models.BPE(model["vocab"], merges, byte_fallback=True)

    tokenizer = exports.tokenizer("gemma", without_merges_across_lines)
    runner = open_file(export(saved(tmp_path / "model", tiny("gemma4"), tokenizer)).path, vocab_only=True)
    assert runner.metadata["tokenizer.ggml.model"] == "gemma4"
    assert_same_tokens(runner, tokenizer, AWKWARD)


def test_smollm2_has_the_same_tokens_and_logits(tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOLLM2)
    model = pack(tf.AutoModelForCausalLM.from_pretrained(SMOLLM2), table=packing.int_scheme(8, 32))
    folder = saved(tmp_path / "model", model, tokenizer)
    chat = [
        {"role": "user", "content": "Why is the sky blue?"},
        {"role": "assistant", "content": " ".join(AWKWARD[8:14])},
    ]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert distance(folder, ids)[0] < ROUNDING_LIMIT
    # The same weights as floats show that rounded activations are all of that difference.
    floats = saved(tmp_path / "floats", load(folder, dtype=torch.float32).dequantize(), tokenizer)
    assert distance(floats, ids)[1] < FLOAT_LIMIT
    runner = open_file(folder.with_suffix(".gguf"))
    assert_same_tokens(runner, tokenizer, [*AWKWARD, prompt])
    answer = runner.create_chat_completion(
        [{"role": "user", "content": "What is the capital of France? Answer in one word."}], temperature=0
    )
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert answer["choices"][0]["finish_reason"] == "stop"
