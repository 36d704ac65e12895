"""Models that do not continue text: what they are calibrated on, how they are measured, and what their cards say."""

import json
import re

import pytest
import scipy.stats
import torch
import transformers as tf
from huggingface_hub import ModelCard
from sentence_transformers import CrossEncoder, SentenceTransformer
from support import media, models, runs
from support.hub import byte_tokenizer, sentences
from support.packing import packed_layers
from support.sentence_models import save_bert, save_embedder

import hf_quant_plugin as hq
from hf_quant_plugin.checkpoint.quality import Quality
from hf_quant_plugin.kernels.devices import Device
from hf_quant_plugin.make.evaluation import agreement

pytestmark = pytest.mark.slow


def save_t5(folder):
    model = models.tiny("t5", vocab_size=257)
    model.decoder.final_layer_norm.weight.data *= 12  # A confident model has something to lose.
    model.shared.weight.data *= 0.3
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def nearest(cli, source, output, scheme, *more):
    result = cli("quantize", source, "-o", output, "-r", scheme, "--method", "rtn", "--group-size=-1", *more)
    assert (output / "config.json").exists(), result.err
    return result


def run_snippet(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    scope = {}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], scope)
    return scope


TASKS = {
    "embedder": (save_embedder, "embeddings", "Neighbour agreement", "SentenceTransformer"),
    "encoder": (save_bert, "embeddings", "Cosine similarity", "feature-extraction"),
    "reranker": (
        lambda f: save_bert(f, "BertForSequenceClassification", num_labels=1),
        "scores",
        "Rank",
        "CrossEncoder",
    ),
    "regressor": (
        lambda f: save_bert(f, "BertForSequenceClassification", num_labels=3, problem_type="regression"),
        *("scores", "Rank correlation", "text-classification"),
    ),
    "classifier": (lambda f: save_bert(f, "BertForSequenceClassification", num_labels=6), "labels", "Label", "text-cl"),
    "tagger": (lambda f: save_bert(f, "BertForTokenClassification", num_labels=6), "labels", "Label", "token-cl"),
    "answerer": (lambda f: save_bert(f, "BertForQuestionAnswering"), "labels", "Label", "QuestionAnswering"),
    "translator": (save_t5, "decoder", "KL from", "Seq2SeqLM"),
}


#: These are measured on the built-in sentences or pairs. The others get fewer rows, which is quicker.
ON_BUILT_IN_ROWS = ("encoder", "reranker", "answerer")


def rows_file(folder, count):
    (folder / "held_out.txt").write_text("\n".join(text[:24] for text in sentences(count)))
    return folder / "held_out.txt"


@pytest.mark.parametrize("case", TASKS)
def test_a_good_model_passes_a_ruined_one_fails_and_the_card_runs(cli, tmp_path, monkeypatch, case):
    save, task, figure, usage = TASKS[case]
    source = save(tmp_path / "dense")
    few_rows = ["--eval-dataset", rows_file(tmp_path, 1 if case == "translator" else 24)]
    good = nearest(
        cli, source, tmp_path / "good", "W8A16", "--json", *(["--eval"] if case in ON_BUILT_IN_ROWS else few_rows)
    )
    assert good.json["quality"]["task"] == task
    card = ModelCard.load(tmp_path / "good/README.md")
    assert f"| {figure}" in card.text
    assert usage in card.text
    assert ("| KL" in card.text) == (task in ("labels", "decoder"))
    scope = run_snippet(tmp_path / "good", monkeypatch)
    assert "=device)" in card.text
    assert packed_layers(scope["model"] if "model" in scope else scope["pipe"].model)

    assert "failed its checks" in nearest(cli, source, tmp_path / "ruined", "W2A16", *few_rows).error
    assert "not pushed" in cli("push", tmp_path / "ruined", "team/ruined").error
    assert cli("push", tmp_path / "ruined", "team/ruined", "--max-kl", "inf").status == 0


@pytest.mark.parametrize(
    ("mode", "dense"),
    [("mean", False), ("cls", True), (("max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens"), False)],
)
def test_an_embedder_is_measured_as_sentence_transformers_runs_it(cli, tmp_path, mode, dense):
    source, texts = save_embedder(tmp_path, mode, dense), sentences(16)
    nearest(cli, source, tmp_path / "out", "W3A16")
    pair = [SentenceTransformer(str(folder)) for folder in (tmp_path / "out", source)]
    own, base = (model.encode(texts, convert_to_tensor=True) for model in pair)
    quality = hq.evaluate(tmp_path / "out", dataset=texts, progress=False)
    assert packed_layers(pair[0])
    assert quality.cosine < 0.999
    assert quality.cosine == pytest.approx(torch.cosine_similarity(own, base).mean().item(), abs=1e-4)
    near = [pair[0].similarity(v, v).topk(6).indices[:, 1:].tolist() for v in (own, base)]
    shared = sum(len(set(a) & set(b)) for a, b in zip(*near, strict=True))
    assert quality.neighbours == pytest.approx(shared / 80, abs=0.02)


def test_the_pooling_flags_of_older_releases(cli, tmp_path):
    source = save_embedder(tmp_path, "cls")
    nearest(cli, source, tmp_path / "out", "W3A16")
    before = hq.evaluate(tmp_path / "out", num_samples=4, progress=False).cosine
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (tmp_path / "out/1_Pooling/config.json").write_text(json.dumps(flags))
    assert hq.evaluate(tmp_path / "out", num_samples=4, progress=False).cosine == before


def test_a_sentence_transformer_is_quantized_in_place_and_saved(tmp_path):
    model = SentenceTransformer(str(save_embedder(tmp_path, dense=True)))
    hq.quantize(model.transformers_model, dataset=sentences(2), progress=False)
    model.save(str(tmp_path / "out"))
    again = SentenceTransformer(str(tmp_path / "out"))
    assert packed_layers(again)
    assert (again.encode(sentences(3)) == model.encode(sentences(3))).all()


def test_a_reranker_is_measured_on_pairs_as_cross_encoder_scores_them(cli, tmp_path):
    source = save_bert(tmp_path / "dense", "BertForSequenceClassification", num_labels=1)
    nearest(cli, source, tmp_path / "out", "W4A16")
    pairs = list(zip(sentences(20, 1), sentences(20, 2), strict=True))
    scores = (CrossEncoder(str(folder)).predict(pairs) for folder in (tmp_path / "out", source))
    quality = hq.evaluate(tmp_path / "out", dataset=[{"query": q, "passage": p} for q, p in pairs], progress=False)
    assert quality.correlation == pytest.approx(scipy.stats.spearmanr(*scores).statistic, abs=0.01)
    assert quality.kl is quality.top1 is None


@pytest.mark.parametrize("seed", range(5))
def test_rank_correlation_with_ties(seed):
    own, base = torch.randint(6, (2, 30, 1), generator=torch.Generator().manual_seed(seed)).float()
    assert agreement.rank_correlation(own, base) == pytest.approx(scipy.stats.spearmanr(own, base).statistic)


def test_a_model_that_gives_every_row_the_same_result_fails():
    base = torch.randn(64, 8, generator=torch.Generator().manual_seed(0)) + 100
    constant = base.mean(0).expand_as(base)
    assert abs(agreement.correlation(constant, base)) < 0.01
    assert agreement.neighbour_agreement(constant, base) < 0.3
    assert agreement.correlation(base, torch.ones_like(base)) is None


def test_the_empty_figure_of_an_older_report_is_not_kept(cli, tmp_path):
    source = save_bert(tmp_path / "dense", "BertForSequenceClassification", num_labels=1)
    nearest(cli, source, tmp_path / "out", "W2A16", "--eval-dataset", rows_file(tmp_path, 4))
    path = tmp_path / "out/hf_quant_report.json"
    digest = json.loads(path.read_text())["quality"]["digest"]
    runs.edit_json(path, quality={"kl": 0.0, "top1": 1.0, "tokens": 8, "rows": 8, "text": "text", "digest": digest})
    assert "rank correlation" in cli("push", tmp_path / "out", "team/old").err


def test_speech_is_calibrated_and_measured_on_a_real_sequence(cli, tmp_path):
    source, clips = media.save_speech_model(tmp_path / "dense"), media.write_clips(tmp_path / "clips", 5)
    (clips / "00.txt").write_text("Good day")
    arguments = ["-d", clips, "--num-samples", 3, "--max-length", 24, "--eval", "--json"]
    result = cli("quantize", source, "-o", tmp_path / "out", *arguments)
    assert result.status == 0, result.err
    report, dense, packed = json.loads(result.out), hq.load(source), hq.load(tmp_path / "out")
    extractor = tf.AutoFeatureExtractor.from_pretrained(source)
    features = [extractor(media.clip(i), sampling_rate=media.RATE, return_tensors="pt") for i in range(5)]

    def spoken(index, count):
        return dense.generate(**features[index], max_new_tokens=count, return_dict_in_generate=True)["sequences"]

    assert report["data"]["tokens"] == 1 + len(" Good day") + sum(spoken(i, 20).numel() for i in (1, 2))
    batches = [{**features[i], "decoder_input_ids": spoken(i, 128)} for i in (3, 4)]
    own, base = (torch.cat([models.logits(m, b)[0] for b in batches]).log_softmax(-1) for m in (packed, dense))
    quality = Quality(**report["quality"])
    assert quality.tokens == len(own) > 20
    assert "did not see" in quality.text
    assert quality.kl == pytest.approx((base.exp() * (base - own)).sum(-1).mean().item(), rel=0.02)


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize("recipe", [runs.recipe("GPTQModifier"), "W4A16"], ids=["all", "preset"])
def test_a_tower_is_quantized_only_if_it_is_targeted_and_sees_data(
    cli, data, tmp_path, monkeypatch, with_images, recipe
):
    source = media.save_vision_model(tmp_path / "dense")
    dataset = media.write_images(tmp_path / "images") if with_images else data
    arguments = [
        "-r",
        recipe if recipe == "W4A16" else json.dumps(recipe),
        "--max-length",
        24,
        "--num-samples",
        6,
        "--json",
    ]
    result = cli("quantize", source, "-o", tmp_path / "out", "-d", dataset, *arguments)
    assert result.status == 0, result.err
    report, packed = json.loads(result.out), packed_layers(hq.load(tmp_path / "out"))
    for part in ("vision_tower", "multi_modal_projector"):
        assert any(part in name for name in packed) == (with_images and recipe != "W4A16")
    assert {layer["measured_on"] for layer in report["layers"]} == {"output"}
    assert ("saw no data: model.vision_tower" in " ".join(report["notes"] + report["fallbacks"])) != with_images
    if with_images and recipe == "W4A16":
        assert report["data"]["tokens"] > 6 * (len("[user]Describe this image.[assistant]") + 4 + 5)
        media.image().save(tmp_path / "photo.jpg")
        assert packed_layers(run_snippet(tmp_path / "out", monkeypatch)["pipe"].model)


def test_an_image_classifier(cli, tmp_path, monkeypatch):
    source, images = media.save_image_classifier(tmp_path / "dense"), media.write_images(tmp_path / "images", 12)
    result = cli("quantize", source, "-o", tmp_path / "out", "-r", "W8A8", "-d", images, "--eval", "--json")
    quality = json.loads(result.out)["quality"]
    assert result.status == 0
    assert quality["correlation"] > 0.99
    assert quality["text"].endswith("calibration has seen")
    media.image().save(tmp_path / "photo.jpg")
    assert packed_layers(run_snippet(tmp_path / "out", monkeypatch)["pipe"].model)


def test_a_model_too_large_to_answer_is_calibrated_and_says_so(cli, data, tmp_path, monkeypatch):
    monkeypatch.setattr(Device, "free_memory", lambda device: 1000)
    report = cli(
        "quantize",
        save_t5(tmp_path / "dense"),
        "-o",
        tmp_path / "out",
        "-r",
        "W8A16",
        "-d",
        data,
        "--num-samples",
        2,
        "--eval-dataset",
        rows_file(tmp_path, 1),
        "--json",
    ).json
    assert "does not fit in memory" in report["fallbacks"][0]
    assert "without the model's answers" in report["quality"]["text"]
