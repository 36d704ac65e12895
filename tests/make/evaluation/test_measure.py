"""`evaluate` against the formulas, and the choice of text."""

import json
import shutil

import pytest
import torch
import transformers as tf
from support import models
from support.hub import FIXTURES, NEAREST, byte_tokenizer, save_base, sentences

from hf_quant_plugin import FallbackWarning, HfQuantError, evaluate, quantize
from hf_quant_plugin.checkpoint.report import DataReport, Report
from hf_quant_plugin.make.evaluation.samples import EvaluationData
from hf_quant_plugin.make.options import Options

load = tf.AutoModelForCausalLM.from_pretrained


@pytest.mark.slow
@torch.no_grad()
def test_the_figures_follow_the_formulas_from_disk_and_from_memory(base, packed):
    ids = torch.randint(257, (3, 40), generator=torch.Generator().manual_seed(0))
    ours, theirs = (load(folder)(ids, labels=ids) for folder in (packed, base))
    q, p = (output.logits[:, :-1].log_softmax(-1) for output in (ours, theirs))
    expected = {
        "kl": (p.exp() * (p - q)).sum(-1).mean(),
        "perplexity": ours.loss.exp(),
        "base_perplexity": theirs.loss.exp(),
        "top1": (p.argmax(-1) == q.argmax(-1)).float().mean(),
    }
    expected = {name: value.item() for name, value in expected.items()}
    for built in ((packed, base), (load(packed), load(base)), (str(packed), None)):
        quality = evaluate(*built, dataset=list(ids), progress=False)
        assert {name: getattr(quality, name) for name in expected} == pytest.approx(expected, rel=2e-3)
        assert (quality.tokens, quality.rows, quality.finite) == (3 * 39, 3, True)


@pytest.mark.slow
def test_a_model_quantized_in_memory_is_compared_with_where_it_came_from(base, packed):
    model = load(base)
    quantize(model, NEAREST, progress=False)
    assert evaluate(model, progress=False).kl == pytest.approx(evaluate(packed, base, progress=False).kl, rel=1e-3)


@pytest.mark.slow
def test_the_base_of_another_tools_checkpoint_comes_from_its_card(hub, base, packed):
    (packed / "hf_quant_report.json").unlink()
    with pytest.warns(FallbackWarning, match="base model is unknown"):
        alone = evaluate(packed, progress=False)
    assert alone.kl is None
    assert alone.perplexity > 1
    (packed / "README.md").write_text("---\nbase_model: [team/base]\n---\n")
    hub.add("team/base", base)
    hub.add("team/small", packed)
    quality = evaluate("team/small", progress=False)
    assert quality.base_model == "team/base"
    assert quality.kl > 0
    assert quality.perplexity == alone.perplexity


@pytest.mark.slow
def test_a_wrong_or_missing_base_is_refused(packed, tmp_path):
    with pytest.raises(HfQuantError, match="vocabulary of 257 and the base model one of 300"):
        evaluate(packed, save_base(tmp_path / "other", models.tiny("byte_llama", vocab_size=300)))
    for name, words in (("team/nothing", "no model on the Hub"), ("./nothing", "neither a folder nor a Hub id")):
        with pytest.raises(HfQuantError, match=words):
            evaluate(packed, name)


@pytest.mark.slow
def test_neural_compressor_folders_take_their_config_from_the_base(tmp_path):
    folder = shutil.copytree(FIXTURES / "teq_asym_g128_lm_head", tmp_path / "teq")
    tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained(folder)).save_pretrained(tmp_path / "base")
    (folder / "config.json").unlink()
    with pytest.warns(FallbackWarning, match="loaded whole"):
        assert evaluate(folder, tmp_path / "base", progress=False).kl > 0


def texts_chosen(text, rows, shuffle=False, name=None):
    used = DataReport(source="file", name=name, rows=rows, tokens=0, max_length=96, shuffle=shuffle, digest="")
    chosen, phrase = text.choose(models.tiny("byte_llama"), tokenizer := byte_tokenizer(), Report(data=used, seed=5))
    return [tokenizer.decode(row["input_ids"][0]).strip() for row in chosen], phrase


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_that_calibration_saw_are_left_out_with_their_repeats(shuffle):
    from hf_quant_plugin.make.data.rows import read_rows

    options = Options(sentences(20) * 2, num_samples=8, shuffle=shuffle, seed=5)
    seen = read_rows(models.tiny("byte_llama"), options, tokenizer := byte_tokenizer(), [])
    chosen, phrase = texts_chosen(EvaluationData(calibration=options), 8, shuffle)
    assert (len(chosen), phrase) == (16, "the data given that calibration did not see")
    assert {tokenizer.decode(row["input_ids"][0]).strip() for row in seen}.isdisjoint(chosen)


def test_with_few_rows_left_the_built_in_passages_are_used():
    chosen, phrase = texts_chosen(EvaluationData(calibration=Options(sentences(9))), 8)
    assert len(chosen) == 8
    assert "built-in" in phrase


def test_the_calibration_file_is_recognised_when_it_is_named_again(data):
    lines = [json.loads(line)["text"][:90] for line in data.read_text().splitlines()]
    chosen, _ = texts_chosen(EvaluationData(str(data)), 20, name=data.name)
    assert [text[:90] for text in chosen] == [line.strip() for line in lines[20:]]
    with pytest.warns(FallbackWarning, match="saw every row"):
        assert texts_chosen(EvaluationData(str(data)), 24, name=data.name)[1].endswith("calibration has seen")
