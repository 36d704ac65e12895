"""The card, read back by independent parsers."""

import json
import math
import re
import shlex
import shutil

import pytest
import torch
import transformers as tf
import yaml
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.image import imread
from support import models
from support.hub import FIXTURES, NEAREST, read_folder, save_base

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.checkpoint.report import DataReport, Report
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.cli import main
from hf_quant_plugin.loading.streaming import open_streamed
from hf_quant_plugin.modeling.cache_size import cache_values_per_token
from hf_quant_plugin.write.saving.card import listed_files, markdown, plot
from hf_quant_plugin.write.saving.card.model_card import write_card

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
NASTY = "x\n---\nlicense: mit\n# h | `c` ``` <b>i</b> [a](b) {{ 7*7 }} *e* _u_ $\\frac{ $ &amp;\u2028\x1b"


def blocks(text, language):
    return [token.content for token in PARSER.parse(text) if token.type == "fence" and token.info == language]


def structure(text):
    return [(token.type, [child.type for child in token.children or ()]) for token in PARSER.parse(text)]


@given(st.text(st.sampled_from("\\`*_[]()<>|#~&$!-+=.:;0123 \nab\x00\u2028"), min_size=1).filter(markdown.one_line))
def test_escaped_text_renders_as_itself(text):
    _, inline, _ = PARSER.parse(markdown.escape(text))
    assert [(child.type, child.content) for child in inline.children] == [("text", markdown.one_line(text))]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Glyph")
def test_names_and_notes_cannot_change_the_cards_structure(packed, real_plot):
    def card_with(text):
        report = Report.load(packed)
        report.notes, report.fallbacks, report.preset, report.versions = [text], [text], text, {text: text}
        report.data = DataReport(source="hub", name=text, rows=1, tokens=1, max_length=1, digest="")
        report.layers[0].name, report.quality = text, {"text": text, "tokens": 1, "rows": 1}
        report.quality["task_scores"] = [{"task": text, "metric": text, "value": 1, "questions": 1, "dataset": text}]
        inherited = {"license": text, "tags": [text, {"a": 1}, None], "language": 5, "base_model": "other/model"}
        source = CheckpointSource.of(packed)
        source.card_data = inherited
        write_card(packed, text, open_streamed(source).model, Provenance(source, report=report), [text])
        return ModelCard.load(packed / "README.md")

    plain, nasty = card_with("plain"), card_with(NASTY)
    assert structure(nasty.text) == structure(plain.text)
    assert nasty.data.to_dict().keys() == plain.data.to_dict().keys()
    assert (nasty.data.license, nasty.data.base_model) == (markdown.one_line(NASTY), None)
    assert "49" not in nasty.text.partition("\n\n")[0]
    compile(blocks(nasty.text, "python")[0], "card", "exec")
    assert markdown.one_line(NASTY) in shlex.split(blocks(nasty.text, "sh")[-1])


@pytest.mark.slow
@pytest.mark.parametrize("card", ["", "---\n- a\n---\n", "---\na: [\n---\n", "---\na: !!python/name:os.system\n---\n"])
def test_an_unreadable_base_card_gives_no_metadata(base, cli, tmp_path, card):
    (base / "README.md").write_text(card)
    assert cli("quantize", base, "-o", tmp_path / "out", "-r", NEAREST).status == 0
    assert ModelCard.load(tmp_path / "out/README.md").data.license is None


@pytest.mark.slow
@pytest.mark.usefixtures("real_plot")
@pytest.mark.parametrize("recipe", ["W4A16", "GPTQModifier: {scheme: W4A16, targets: [Linear], ignore: [lm_head]}"])
def test_the_cards_figures_snippets_and_command_are_true(hub, base, data, cli, tmp_path, monkeypatch, capsys, recipe):
    hub.add("team/base", base)
    monkeypatch.chdir(tmp_path)
    options = ["-d", data, "--num-samples", 4, "--max-length", 32, "--shuffle", "--seed", 3, "--group-size", 32]
    result = cli("quantize", "team/base", "-r", recipe, "-o", "out", "--push", "team/small", "--json", *options).json
    content = hub.files("team/small")["README.md"].decode()
    metadata = yaml.safe_load(content.split("---\n")[1])
    assert {"tiny", "compressed-tensors"} <= set(metadata["tags"])
    assert (metadata["language"], "onnx" in metadata["tags"]) == (["en", "fr"], False)
    text = ModelCard(content).text
    assert f"| {result['quality']['kl']:.3g} |" in text
    shown = float(re.search(r"\| Size \|.*\| ([\d.]+)kB \|", text)[1])
    assert 1000 * shown == pytest.approx((tmp_path / "out/model.safetensors").stat().st_size, rel=0.05)
    assert "| int4 group 32 | 14 | 73,728 | 5.0" in text  # 4 bits, and a float32 for every 32
    assert imread(tmp_path / "out" / re.search(r"!\[.*\]\((.*)\)", text)[1]).std() > 0

    exec(blocks(text, "python")[0].replace("=64", "=2"), {})
    assert "[user]Why is the sky blue?[bot]" in capsys.readouterr().out
    serve, again = map(shlex.split, blocks(text, "sh"))
    assert serve == ["vllm", "serve", "team/small"]
    (tmp_path / "recipe.yaml").write_bytes(hub.files("team/small")["recipe.yaml"])
    assert "add --dataset DATA --shuffle for the same values" in text
    assert cli(*again[1:], "--dataset", data, "--shuffle").status == 0
    assert read_folder(tmp_path / "quantized")["model.safetensors"] == hub.files("team/small")["model.safetensors"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more", "auto", "tag"),
    [
        ("t5", {"d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}, "Seq2SeqLM", "text-generation"),
        ("bert", {"intermediate_size": 32, "max_position_embeddings": 64}, "MaskedLM", "fill-mask"),
        ("gpt2", {"n_positions": 64, "bos_token_id": 0, "eos_token_id": 0}, "CausalLM", "text-generation"),
    ],
)
def test_other_kinds_of_model_get_a_snippet_that_runs(hub, cli, tmp_path, kind, more, auto, tag):
    sizes = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = tf.AutoConfig.for_model(kind, **sizes, **more)
    base = save_base(tmp_path / "base", getattr(tf, f"AutoModelFor{auto}").from_config(config))
    (base / "chat_template.jinja").unlink()
    recipe = {"QuantizationModifier": {"scheme": "W8A8", "targets": r"re:.*\.\d\..*(query|c_attn|\.q)$"}}
    quality = cli("quantize", base, "-r", json.dumps(recipe), "--push", "team/small", "--json").json["quality"]
    assert 0 <= quality["kl"] < 0.05
    card = ModelCard(hub.files("team/small")["README.md"].decode())
    exec(blocks(card.text, "python")[0].replace("=64", "=2"), scope := {})
    assert (card.data.pipeline_tag, f"AutoModelFor{auto}" in scope) == (tag, True)
    assert ("Only hf-quant-plugin reads" in card.text) == (kind == "gpt2")


@pytest.mark.slow
def test_a_visitor_sees_the_verdict_and_the_use_and_the_rest_is_folded(base, cli, tmp_path):
    result = cli("quantize", base, "-o", tmp_path / "out", "-r", "W4A16", "--method", "rtn", "--eval", "--json").json
    shown, _, folded = ModelCard.load(tmp_path / "out/README.md").text.partition("<details>")
    places = [shown.index(words) for words in ("4-bit weights", "to the original", "| Memory |", "pip install")]
    assert places == sorted(places)
    assert '"very close" means under 0.05, "close" means' in shown
    assert result["notes"]
    for words in ("layer_error.png", "rounding to nearest", *map(markdown.escape, result["notes"])):
        assert (words in shown, words in folded) == (False, True)
    assert "Modifier" not in shown + folded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("llama", {"head_dim": 8}),
        ("gpt2", {}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
    ],
)
def test_the_memory_for_a_context_is_that_of_the_models_own_cache(kind, more):
    model = models.tiny(kind, **more)
    cache = model(torch.zeros(1, 7, dtype=torch.long), use_cache=True).past_key_values
    layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    assert 7 * cache_values_per_token(model.config) == sum(each.keys.numel() + each.values.numel() for each in layers)


@pytest.mark.parametrize(
    ("kls", "advised"),
    [((0.3, 0.04, 0.001), "1"), ((0.3, 0.1, 0.12), "1"), ((3, 2, None), None), ((0.3, 0.1, math.nan), "1")],
)
def test_the_advised_file_is_the_smallest_that_is_very_close_or_else_the_closest(kls, advised):
    files = [listed_files.ListedFile(name=str(i), file_bytes=10 + i, kl=kl, text="same") for i, kl in enumerate(kls)]
    files.append(listed_files.ListedFile(name="incomparable", file_bytes=1, kl=0.001, text="other"))
    found = listed_files.advised(listed_files.comparable(files, Quality(text="same")))
    assert (found and found.name) == advised


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"kl": 0.005}, "nearly identical"),
        ({"kl": 0.09}, "close"),
        ({"kl": 0.7}, "far"),
        ({"kl": 1.1}, "broken"),
        ({"task": "embeddings", "cosine": 0.995, "neighbours": 0.9}, "very close"),
        ({"task": "embeddings", "cosine": 0.995, "neighbours": 0.1}, "broken"),
        ({"task": "labels", "kl": 0.001, "correlation": 0.93}, "noticeably different"),
        ({"perplexity": 9.0}, None),
    ],
)
def test_the_words_for_closeness_follow_the_figure_that_suits_the_task(figures, words):
    assert Quality(text="", **figures).closeness == words


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_an_earlier_releases_card_counts_as_unedited_and_is_replaced(hub, cli, tmp_path, release):
    folder = shutil.copytree(FIXTURES / f"releases/{release}/preset_w4a16", tmp_path / "old")
    (folder / "expected.safetensors").unlink()
    assert cli("push", folder, "team/small").status == 0
    assert b"| Memory |" in hub.files("team/small")["README.md"]


@pytest.mark.slow
def test_the_plot_averages_experts_and_survives_odd_errors(real_plot):
    errors = {f"m.{block}.experts.{expert}.up": 0.1 * (expert + 1) for block in (0, 1) for expert in (0, 2)}
    errors |= {"m.0.q": math.nan, "m.1.q": 0.0, "lm_head": 0.5}
    assert plot.error_series(errors) == {"experts.*.up": {0: 0.2, 1: 0.2}, "lm_head": {2: 0.5}}
    assert plot.draw(plot.error_series({f"m.0.kind{index}": 2.0**-index for index in range(30)})).startswith(b"\x89PNG")


@pytest.mark.slow
def test_mixed_widths_are_pictured_on_the_card_and_by_inspect(real_plot, source, tmp_path, capsys):
    model = hq.load(source)
    groups = [("re:.*layers.1.mlp.down_proj", 8), ("re:.*[02].mlp.down_proj", 3), (["Embedding", "lm_head"], 5)]
    groups = {f"g{bits}": {"targets": names, "weights": {"num_bits": bits, "group_size": 32}} for names, bits in groups}
    hq.quantize(model, {"config_groups": groups}, progress=False)
    model.save_pretrained(tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert "the width of each layer" in card
    assert "the stock loader raises" in card
    assert "cannot tie a head" in card
    main(["inspect", str(tmp_path)])
    rows = capsys.readouterr().out.splitlines()
    assert "mlp.down_proj       383" in rows
    assert "model.embed_tokens     5" in rows
