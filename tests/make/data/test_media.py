"""Images and audio in every form, against what the model's processor makes of them."""

import base64
import io
import json

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from support import media
from support.hub import byte_tokenizer
from support.media import RATE, clip, image
from support.models import tiny

from hf_quant_plugin import DataError, load
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.data.batches import ANSWER, TRANSCRIPT
from hf_quant_plugin.make.data.media import Medium
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options


class Reader:
    def __init__(self, folder):
        self.model, self.source = load(folder), CheckpointSource.of(folder)
        self.processor = tf.AutoProcessor.from_pretrained(folder)

    def __call__(self, dataset, **options):
        return read_rows(self.model, Options(dataset, **options), self.source.tokenizer(), [], source=self.source)


@pytest.fixture(scope="module")
def hear(tmp_path_factory):
    return Reader(media.save_speech_model(tmp_path_factory.mktemp("speech")))


@pytest.fixture(scope="module")
def see(tmp_path_factory):
    return Reader(media.save_vision_model(tmp_path_factory.mktemp("vision")))


def encoded(picture):
    picture.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def audio_forms(folder):
    file = media.write_clips(folder, 1) / "00.wav"
    column = datasets.Dataset.from_dict({"audio": [{"bytes": file.read_bytes(), "path": None}], "id": ["a b c"]})
    column = column.cast(datasets.Features(audio=datasets.Audio(), id=datasets.Value("string")))
    (folder.parent / "rows.csv").write_text("path,speaker\nclips/00.wav,a woman from Leeds\n")
    return {
        "folder": folder,
        "file": str(file),
        "names": [str(file)],
        "table": folder.parent / "rows.csv",
        "array": [clip()],
        "decoded": [{"audio": {"array": clip(), "sampling_rate": RATE}, "file": "gone.wav"}],
        "column": column,
    }


@pytest.mark.parametrize("form", ["folder", "file", "names", "table", "array", "decoded", "column"])
def test_forms_of_audio(hear, tmp_path, form):
    (row,) = hear(audio_forms(tmp_path / "clips")[form])
    expected = hear.processor.feature_extractor(clip(), sampling_rate=RATE, return_tensors="pt")
    assert row.keys() == {"input_features"}
    assert torch.equal(row["input_features"], expected["input_features"])


def test_audio_is_mixed_down_and_resampled(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.stack([clip(rate=8000) * 1.5, clip(rate=8000) * 0.5], 1), 8000)
    assert np.abs(Medium("audio", "a.flac").decode(tmp_path, 1000) - clip(rate=1000))[100:-100].max() < 1e-2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,transcription\n00.wav,Good day\n"),
        ("metadata.jsonl", '{"file_name": "00.wav", "sentence": "Good day", "locale": "en GB"}\n'),
        ("metadata.csv", "Clips, all of them\n\nfile_name;Transcript\n00.wav;Good day\n"),
        ("00.txt", "Good day\n"),
    ],
)
def test_transcripts(hear, tmp_path, name, content):
    (media.write_clips(tmp_path / "train", 1) / name).write_text(content)
    (row,) = hear(tmp_path)
    assert hear.processor.tokenizer.decode(row[TRANSCRIPT][0]) == " Good day"


def test_the_transcript_of_a_clip_that_is_cut_is_dropped(hear):
    assert TRANSCRIPT not in hear([{"audio": clip(seconds=3), "text": "Good day"}])[0]


def test_labels_are_what_the_decoder_reads(hear):
    (row,) = hear([{"input_features": torch.zeros(8, 32), "labels": [5, 6, 7, 2, -100]}])
    assert row["decoder_input_ids"].tolist() == [[1, 5, 6, 7]]


def chat_with(part):
    user = {"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}
    return [user, {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]}]


def image_forms(folder):
    file, inline = media.write_images(folder, 1) / "00.png", base64.b64encode(encoded(image())).decode()
    (folder / "chats.jsonl").write_text(json.dumps({"messages": chat_with({"type": "image", "path": "00.png"})}))
    turns = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Noise."}]
    table = datasets.Dataset.from_list([{"image": image(), "question": "What is it?", "answer": "Noise."}])
    return {
        "object": [chat_with({"type": "image", "image": image()})],
        "file": folder / "chats.jsonl",
        "openai": [chat_with({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{inline}"}})],
        "placeholder": [{"messages": chat_with({"type": "image"}), "images": [image()]}],
        "sharegpt": [{"conversations": turns, "image": str(file)}],
        "column": table,
    }


@pytest.mark.parametrize("form", ["object", "file", "openai", "placeholder", "sharegpt", "column"])
def test_forms_of_a_chat_about_an_image(see, tmp_path, form):
    (row,) = see(image_forms(tmp_path)[form])
    chat = chat_with({"type": "image", "image": image()})
    expected = see.processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    assert row.keys() == expected.keys()
    assert all(torch.equal(row[key], expected[key]) for key in row)


def test_bare_images_await_an_answer_and_text_may_stand_between(see, tmp_path):
    rows = [*see(media.write_images(tmp_path, 1)), *see(["Plain words.", image(), {"text": "More words."}])]
    assert [ANSWER in row for row in rows] == [True, False, True, False]
    assert see.processor.decode(rows[0]["input_ids"][0]).endswith("Describe this image.[assistant]")


def test_text_that_mentions_a_file_stays_text(see):
    rows = see(["The plot is in figure.png", {"text": "Plain words.", "source": "scan.png"}])
    assert [row.keys() for row in rows] == [{"input_ids"}] * 2


def test_mistakes_name_their_place(see, tmp_path):
    (tmp_path / "bad.png").write_text("not an image")
    for dataset, message in [
        (tmp_path, "bad.png cannot be read"),
        ([{"image": "gone.jpg"}], "gone.jpg cannot be read"),
        ([chat_with({"type": "image"})], "place for an image"),
    ]:
        with pytest.raises(DataError, match=message):
            see(dataset)
    with pytest.raises(DataError, match="no processor"):
        read_rows(see.model, Options([image()]), byte_tokenizer(), [])
    with pytest.raises(DataError, match="LlamaForCausalLM does not read"):
        read_rows(tiny(), Options(media.write_images(tmp_path / "images")), byte_tokenizer(), [])


def test_a_text_model_reports_the_images_that_it_drops():
    read_rows(tiny(), Options([chat_with({"type": "image", "image": image()})]), byte_tokenizer(), notes := [])
    assert "only their text" in notes[0]


def test_a_data_set_from_the_hub_cannot_name_a_local_file(tmp_path):
    with pytest.raises(DataError, match="not followed"):
        Medium("image", str(media.write_images(tmp_path, 1) / "00.png")).decode(None, None)
