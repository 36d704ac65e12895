"""What a GGUF file takes from the files beside the weights: pooling, a rank head, sampling settings and templates."""

import shutil

import gguf
import pytest
import torch
from support import exports, packing
from support.exports import CHAT, add_modules, export, pack, read, save_reranker, saved, tiny, write_json
from support.runs import edit_json

from hf_quant_plugin import load
from hf_quant_plugin.errors import CheckpointError, UnsupportedError
from hf_quant_plugin.make.calibration import runner

pytestmark = pytest.mark.slow

QUICK = ("--method", "rtn", "--quiet")
LAST, MEAN, CLS = gguf.PoolingType.LAST, gguf.PoolingType.MEAN, gguf.PoolingType.CLS


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    def change(backend):
        exports.ends_each_text(backend)
        exports.with_answers(backend)

    return saved(tmp_path_factory.mktemp("metadata") / "model", tiny("qwen3"), exports.tokenizer("qwen2", change))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def metadata(path, *keys):
    fields = gguf.GGUFReader(path).fields
    return [fields[key].contents() if key in fields else None for key in keys]


def exported(folder, *keys):
    return metadata(export(folder).path, *keys)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, LAST),
        ({"pooling_mode_cls_token": True}, CLS),
        ({"pooling_mode_mean_tokens": True}, MEAN),
        ({"pooling_mode": "lasttoken", "pooling_mode_mean_tokens": True, "include_prompt": False}, LAST),
        ({"pooling_mode": ["cls"]}, CLS),
        ({"embedding_dimension": 64}, MEAN),
    ],
)
def test_each_spelling_of_a_pooling_reaches_the_file(folder, config, expected):
    assert exported(add_modules(folder, Pooling=config, Normalize={}), "qwen3.pooling_type") == [expected]


def test_the_pooling_of_embedding_config_reaches_the_file(folder):
    write_json(folder / "embedding_config.json", {"pooling": "last_token"})
    assert exported(folder, "qwen3.pooling_type") == [LAST]


@pytest.mark.parametrize("named_class", ["Qwen3ForCausalLM", "Qwen3Model"])
def test_a_quantized_embedder_keeps_its_pooling_and_its_last_token(cli, folder, tmp_path, named_class):
    tiny("qwen3").model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=[named_class])
    add_modules(folder, Pooling={"pooling_mode": "lasttoken"}, Normalize={})
    result = cli("quantize", folder, "-o", tmp_path / "out.gguf", "--json", *QUICK)
    assert result.json["gguf"]["task"] == "embedding"
    assert metadata(tmp_path / "out.gguf", "qwen3.pooling_type", "tokenizer.ggml.add_eos_token") == [LAST, True]


def test_a_model_with_neither_a_head_nor_a_pooling_is_refused(folder):
    tiny("qwen3").model.save_pretrained(folder)
    with pytest.raises(UnsupportedError, match="Qwen3Model has no head"):
        export(folder)


@pytest.mark.parametrize(
    ("modules", "words"),
    [
        ({"Pooling": {"pooling_mode": "max"}}, "pooling is max"),
        ({"Pooling": {"pooling_mode_weightedmean_tokens": True}}, "pooling is weightedmean"),
        ({"Pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}}, "cls with mean"),
        ({"Pooling": {"pooling_mode": "mean", "include_prompt": False}}, "include_prompt"),
        ({"Pooling": {}, "Dense": {"in_features": 64, "out_features": 8}, "Normalize": {}}, "Pooling, Dense"),
        ({"SpladePooling": {}}, "SpladePooling"),
        ({"LogitScore": {"true_token_id": 5000}}, "vocabulary lacks"),
        ({"LogitScore": {"true_token_id": 7, "false_token_id": 8}}, "no chat template"),
    ],
)
def test_a_step_that_llama_cpp_lacks_is_refused_before_calibration(cli, folder, tmp_path, monkeypatch, modules, words):
    monkeypatch.setattr(runner, "run", lambda *_: pytest.fail("calibration has started"))
    assert words in cli("quantize", add_modules(folder, **modules), "-o", tmp_path / "out.gguf", *QUICK).error


def test_an_embedder_that_lowers_its_text_is_refused(folder):
    write_json(add_modules(folder, Pooling={}) / "sentence_bert_config.json", {"do_lower_case": True})
    with pytest.raises(UnsupportedError, match="do_lower_case"):
        export(folder)


@pytest.mark.parametrize("content", ["{", "[3]", '[{"type": "sentence_transformers.models.Transformer"}]'])
def test_a_damaged_list_of_modules_is_not_taken_for_none(folder, content):
    (folder / "modules.json").write_text(content)
    with pytest.raises(CheckpointError, match=r"modules\.json"):
        export(folder)


def test_a_missing_pooling_config_is_not_taken_for_the_mean(folder):
    shutil.rmtree(add_modules(folder, Pooling={}) / "1_Pooling")
    with pytest.raises(CheckpointError, match="1_Pooling"):
        export(folder)


def test_a_default_prompt_is_reported(folder):
    settings = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
    write_json(add_modules(folder, Pooling={}, Normalize={}) / "config_sentence_transformers.json", settings)
    (note,) = export(folder).notes
    assert "'Find: ' before each text" in note


@pytest.mark.parametrize("head", ["dense", "packed", "tied and packed"])
def test_a_rank_head_is_the_rows_of_the_two_answers(tmp_path, head):
    model = tiny("qwen3", torch.float16, tie_word_embeddings="tied" in head)
    if head == "packed":
        model = packing.pack(model, exports.Q4_0, ignore=())
    elif head == "tied and packed":
        model = pack(model, table=exports.Q4_0)
    folder = save_reranker(tmp_path / "model", model)
    values, _, tensors = read(export(folder).path)
    rows = [values["tokenizer.ggml.tokens"].index(answer) for answer in ("yes", "no")]
    loaded = load(folder, dtype=torch.float32)
    weight = (loaded if head == "dense" else loaded.dequantize()).lm_head.weight
    assert values["qwen3.pooling_type"] == gguf.PoolingType.RANK
    torch.testing.assert_close(tensors["cls.output.weight"].float(), weight[rows], rtol=1e-3, atol=0)


def test_a_rerankers_prompt_comes_from_its_chat_template(tmp_path):
    turns = (
        "<|turn|>system\nIs it relevant?",
        "<|turn|>query\n{query}",
        "<|turn|>document\n{document}",
        "<|turn|>answer",
    )
    folder = save_reranker(tmp_path / "model", tiny("qwen3"))
    assert exported(folder, "tokenizer.chat_template.rerank") == ["<|stop|>\n".join(turns)]


@pytest.mark.parametrize(
    ("family", "template", "words"),
    [
        ("qwen2", CHAT, "only for a causal Qwen3"),
        ("qwen3", "{{ messages[1].content }}", "drops the query or the document"),
        ("qwen3", CHAT.replace("m.content", "m.content | lower"), "changes or drops"),
    ],
)
def test_a_reranker_that_llama_cpp_would_score_otherwise_is_refused(tmp_path, family, template, words):
    (save_reranker(tmp_path / "model", tiny(family)) / "chat_template.jinja").write_text(template)
    with pytest.raises(UnsupportedError, match=words):
        export(tmp_path / "model")


@pytest.mark.parametrize("mark", ["folder", "card", "repository"])
def test_qwen3_reranker_is_known_by_its_name_even_after_quantizing(cli, hub, folder, tmp_path, mark):
    if mark == "folder":
        folder = folder.rename(tmp_path / "Qwen3-Reranker-0.6B")
    elif mark == "card":
        (folder / "README.md").write_text("# Qwen3-Reranker-0.6B\n")
    else:
        hub.add("team/Qwen3-Reranker-0.6B", folder)
        folder = "team/Qwen3-Reranker-0.6B"
    assert cli("quantize", folder, "-o", tmp_path / "out.gguf", *QUICK).status == 0
    pooling, prompt = metadata(tmp_path / "out.gguf", "qwen3.pooling_type", "tokenizer.chat_template.rerank")
    assert pooling == gguf.PoolingType.RANK
    assert "<Query>: {query}\n<Document>: {document}<|im_end|>" in prompt


def test_a_language_model_gets_no_pooling_and_no_sampling_settings_that_it_did_not_ask_for(folder):
    file = export(folder)
    assert not [key for key in gguf.GGUFReader(file.path).fields if "pooling" in key or "sampling" in key]
    assert (file.task, file.ollama_params) == ("text", {})


def test_sampling_settings_have_the_keys_and_types_that_the_gguf_package_gives_them(cli, folder, tmp_path):
    settings = {"temperature": 1, "top_k": -1, "top_p": 0.75, "min_p": 0.125, "repetition_penalty": 1.25, "mirostat": 2}
    write_json(folder / "generation_config.json", {"do_sample": True, **settings})
    result = cli("quantize", folder, "-o", tmp_path / "out.gguf", "--json", *QUICK)
    peer = gguf.GGUFWriter(None, "qwen3")
    for name, value in zip(
        ("temp", "top_k", "top_p", "min_p", "penalty_repeat", "mirostat"), settings.values(), strict=True
    ):
        getattr(peer, f"add_sampling_{name}")(value)
    expected = {key: (item.value, item.type) for key, item in peer.kv_data[0].items() if "sampling" in key}
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    assert {key: (field.contents(), field.types[0]) for key, field in fields.items() if "sampling" in key} == expected
    params = {"temperature": 1, "top_k": -1, "top_p": 0.75, "min_p": 0.125, "repeat_penalty": 1.25}
    assert result.json["gguf"]["ollama_params"] == params


@pytest.mark.parametrize("setting", [{"temperature": "warm"}, {"top_k": 2.5}, {"top_k": 2**40}])
def test_a_sampling_setting_that_the_file_cannot_hold_is_named(folder, setting):
    write_json(folder / "generation_config.json", {"do_sample": True, **setting})
    with pytest.raises(CheckpointError, match=next(iter(setting))):
        export(folder)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_the_template_of_a_processor_reaches_the_file(folder, name):
    write_json(folder / name, {"chat_template": "the processor's"})
    assert exported(folder, "tokenizer.chat_template") == [CHAT]
    for stale in ("model.gguf", "model/chat_template.jinja"):
        (folder.parent / stale).unlink()
    assert exported(folder, "tokenizer.chat_template") == ["the processor's"]


def test_named_templates_are_listed(folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool-use.jinja").write_text("tools")
    keys = "tokenizer.chat_templates", "tokenizer.chat_template.tool_use", "tokenizer.chat_template"
    assert exported(folder, *keys) == [["tool_use"], "tools", CHAT]
