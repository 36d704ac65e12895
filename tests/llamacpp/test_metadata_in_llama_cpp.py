"""What llama.cpp makes of a file's pooling, causality, rank head, sampling settings and templates."""

import llama_cpp
import numpy as np
import pytest
import torch
import transformers as tf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import exports, models
from support.exports import add_modules, export, pack, save_reranker, saved, tiny, write_json
from support.llama_cpp_files import FLOAT_LIMIT, ROUNDING_LIMIT, assert_same_tokens, open_file
from tokenizers import AddedToken, normalizers

from hf_quant_plugin import load

TEXTS = ["Why is the sky blue?", "The shop opens at nine, and closes at five."]


def pooled(runner, ids, width):
    """What llama.cpp gives for one sequence, with the pooling that the file names."""
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(runner.ctx), True)
    tokens = (llama_cpp.llama_token * len(ids))(*ids)
    assert llama_cpp.llama_decode(runner.ctx, llama_cpp.llama_batch_get_one(tokens, len(ids))) == 0
    return torch.tensor(llama_cpp.llama_get_embeddings_seq(runner.ctx, 0)[:width])


def assert_same_embeddings(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    found = open_file(export(folder).path, embedding=True).embed(TEXTS, normalize=True)
    assert models.distance(torch.tensor(found), expected) < FLOAT_LIMIT


@pytest.mark.parametrize(
    ("family", "mode", "is_causal"),
    [
        ("qwen3", "lasttoken", True),
        ("qwen3", "cls", False),
        ("qwen2", "mean", False),
        ("mistral", "lasttoken", True),
        ("gemma3", "mean", True),
        ("qwen3_moe", "mean", True),
    ],
)
def test_an_embedder_gives_the_vectors_of_sentence_transformers(tmp_path, family, mode, is_causal):
    """It has the class of a language model, as Qwen3-Embedding has."""
    tokenizer = exports.tokenizer("qwen2", exports.ends_each_text)
    tokenizer.pad_token = "<unk>"
    folder = saved(tmp_path / "model", tiny(family, is_causal=is_causal), tokenizer)
    assert_same_embeddings(add_modules(folder, Pooling={"embedding_dimension": 64, "pooling_mode": mode}, Normalize={}))


def test_an_embedder_that_sentence_transformers_saved_gives_the_same_vectors(tmp_path):
    """It has no head."""
    tokenizer = exports.tokenizer("llama-bpe")
    tokenizer.pad_token, tokenizer.chat_template = "<unk>", None
    transformer = modules.Transformer(str(saved(tmp_path / "plain", tiny("llama"), tokenizer)))
    steps = [transformer, modules.Pooling(64, "mean"), modules.Normalize()]
    SentenceTransformer(modules=steps).save(str(tmp_path / "model"), create_model_card=False)
    assert_same_embeddings(tmp_path / "model")


@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "granite"])
def test_a_bidirectional_model_has_the_same_logits(tmp_path, family):
    model, ids = tiny(family, is_causal=False), models.tokens(1, 24)
    runner = open_file(export(saved(tmp_path / "model", model, exports.tokenizer("gpt-2"))).path)
    runner.eval(ids[0].tolist())
    found = torch.from_numpy(np.array(runner.scores[:24]))
    assert models.distance(found, models.logits(model, ids)[0]) < FLOAT_LIMIT
    assert models.distance(found, models.logits(tiny(family), ids)[0]) > 10 * FLOAT_LIMIT


def rerank_prompt(runner, query, document):
    """As llama-server makes it."""
    template = llama_cpp.llama_model_chat_template(runner.model, b"rerank").decode()
    prompt = template.replace("{query}", query).replace("{document}", document)
    return runner.tokenize(prompt.encode(), add_bos=False, special=True)


@pytest.mark.parametrize("answers", [("yes", "no"), ("yes",)], ids="-".join)
def test_a_reranker_gives_the_score_of_sentence_transformers(tmp_path, answers):
    folder = save_reranker(tmp_path / "model", tiny("qwen3", tie_word_embeddings=False), answers)
    (expected,) = CrossEncoder(str(folder), device="cpu").predict([tuple(TEXTS)])
    runner = open_file(export(folder).path, embedding=True)
    assert pooled(runner, rerank_prompt(runner, *TEXTS), 1).item() == pytest.approx(expected, abs=1e-4)


def test_a_quantized_qwen3_reranker_gives_the_probability_of_yes(tmp_path):
    tokenizer = exports.tokenizer("qwen2", exports.with_answers)
    folder = saved(tmp_path / "Qwen3-Reranker", pack(tiny("qwen3", torch.float16), table=exports.Q4_0), tokenizer)
    runner = open_file(export(folder).path, embedding=True)
    ids = rerank_prompt(runner, "Why?", "So.")
    logits = models.logits(load(folder, dtype=torch.float32), torch.tensor([ids]))[0, -1]
    expected = logits[tokenizer.convert_tokens_to_ids(["yes", "no"])].softmax(0)
    assert models.distance(pooled(runner, ids, 2), expected) < ROUNDING_LIMIT


def test_llama_cpp_finds_each_sampling_setting_under_its_own_key(tmp_path):
    model = tiny("llama")
    model.generation_config.update(do_sample=True, temperature=0.625, top_k=20, top_p=0.75, min_p=0.125)
    model.generation_config.repetition_penalty = 1.25
    runner = open_file(export(saved(tmp_path / "model", model, exports.tokenizer("gpt-2"))).path, vocab_only=True)
    expected = {"TEMP": 0.625, "TOP_K": 20, "TOP_P": 0.75, "MIN_P": 0.125, "PENALTY_REPEAT": 1.25}
    for name, value in expected.items():
        key = llama_cpp.llama_model_meta_key_str(getattr(llama_cpp, f"LLAMA_MODEL_META_KEY_SAMPLING_{name}"))
        assert float(runner.metadata[key.decode()]) == value


def test_llama_cpp_finds_a_processors_template(tmp_path):
    folder = saved(tmp_path / "model", tiny("gemma3_vision"), exports.tokenizer("gemma"))
    (folder / "chat_template.jinja").unlink()
    write_json(folder / "chat_template.json", {"chat_template": exports.CHAT})
    runner = open_file(export(folder).path, vocab_only=True)
    assert llama_cpp.llama_model_chat_template(runner.model, None).decode() == exports.CHAT


def opened_with(tmp_path, kind, change):
    folder = saved(tmp_path / "model", tiny("llama"), exports.tokenizer(kind, change))
    file = export(folder)
    return file, open_file(file.path, vocab_only=True), tf.AutoTokenizer.from_pretrained(folder)


def test_the_note_on_nfc_is_true(tmp_path):
    """When this fails, llama.cpp has begun to apply the key to BPE, and the note can go."""
    file, runner, tokenizer = opened_with(
        tmp_path, "qwen2", lambda backend: setattr(backend, "normalizer", normalizers.NFC())
    )
    assert runner.metadata["tokenizer.ggml.normalizer.nfc"] == "true"
    assert_same_tokens(runner, tokenizer, ["caf\u00e9"])
    assert runner.tokenize("cafe\u0301".encode()) != tokenizer("cafe\u0301").input_ids
    assert "ignores that in BPE" in file.notes[0]


def test_a_prompt_does_not_end_in_the_end_of_text(tmp_path):
    _, runner, tokenizer = opened_with(tmp_path, "qwen2", exports.ends_each_text)
    assert runner.tokenize(b"Hello") == tokenizer("Hello", add_special_tokens=False).input_ids


@pytest.mark.parametrize("normalized", [True, False])
def test_an_added_word_with_a_space_mark_is_reached_by_the_same_text(tmp_path, normalized):
    word = AddedToken("\u2581lighthouse", normalized=normalized)
    _, runner, tokenizer = opened_with(tmp_path, "gemma", lambda backend: backend.add_tokens([word]))
    texts = ["a lighthouse keeper", "lighthouse"] if normalized else ["a lighthouse", "a\u2581lighthouse keeper"]
    assert_same_tokens(runner, tokenizer, texts)
