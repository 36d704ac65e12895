"""A folder of images or audio gives what a person sees in it, and counts what it passes over."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import media

from hf_quant_plugin import DataError
from hf_quant_plugin.make.data.media import Medium, media_in
from hf_quant_plugin.make.data.records import records

RAMP = np.tile(np.linspace(0, 1, 24), (20, 1))
CAPTIONS = ["a café at dusk", "two boats", "a hill"]


@pytest.fixture
def folder(tmp_path):
    return media.write_images(tmp_path / "data", 3)


def read(folder, modalities=("image", "text")):
    """The name of each record's image and its text, and the notes."""
    found = list(records(folder, notes := [], modalities=modalities))
    names = [next((column[0].value.name for column in media_in(record).values()), None) for record in found]
    return list(zip(names, [record.get("text") for record in found], strict=True)), " ".join(notes)


def captioned(texts=CAPTIONS):
    return [(f"{index:02}.png", text) for index, text in enumerate(texts)]


@pytest.mark.parametrize("modalities", [("image",), ("image", "text")])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("people.csv", "name,age\nann,31\nbob,45\n"),
        ("deep/log.jsonl", '{"step": 1}\n'),
        ("broken.json", "{"),
        ("old.parquet", "junk"),
        ("photo.heic", "junk"),
        ("clip.wav", "junk"),
        ("README.txt", "About these images"),
    ],
)
def test_a_stray_file_is_counted_and_replaces_nothing(folder, name, content, modalities):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content)
    rows, notes = read(folder, modalities)
    assert rows == captioned([None] * 3)
    assert f"passed over (1 .{name.rpartition('.')[2]})" in notes
    assert name not in notes


@pytest.mark.parametrize("name", ["metadata.CSV", "metadata.json", "Metadata.jsonl", "metadata.parquet", "list.tsv"])
@pytest.mark.parametrize("spelling", ["{}.png", "./{}.png", "images\\{}.PNG", "{}"])
def test_a_table_gives_each_image_its_text(folder, name, spelling):
    table = pd.DataFrame({"file_name": [spelling.format(f"{index:02}") for index in range(3)], "text": CAPTIONS})
    writers = {
        "csv": lambda path: table.to_csv(path, index=False),
        "tsv": lambda path: table.to_csv(path, index=False, sep="\t"),
        "json": lambda path: table.to_json(path, orient="records"),
        "jsonl": lambda path: table.to_json(path, orient="records", lines=True),
        "parquet": table.to_parquet,
    }
    writers[name.lower().rpartition(".")[2]](folder / name)
    assert read(folder) == (captioned(), "")


def test_captions_may_be_a_mapping_from_file_names(folder):
    (folder / "captions.json").write_text(json.dumps(dict(captioned())))
    assert read(folder) == (captioned(), "")


def test_images_that_a_table_leaves_out_are_used_too(folder):
    (folder / "notes.csv").write_text("file_name,text\n01.png,two boats\n")
    rows, notes = read(folder)
    assert rows == [("01.png", "two boats"), ("00.png", None), ("02.png", None)]
    assert "no row for 2 of its 3" in notes


def test_a_table_of_text_follows_the_images_if_the_model_reads_text(folder):
    (folder / "train.jsonl").write_text('{"text": "Plain words."}\n')
    assert read(folder)[0] == [*captioned([None] * 3), (None, "Plain words.")]
    assert read(folder, ("image",))[0] == captioned([None] * 3)


def test_a_logo_does_not_replace_a_parquet_data_set(tmp_path):
    texts = [f"Row {number} of many." for number in range(500)]
    pd.DataFrame({"text": texts}).to_parquet(tmp_path / "train.parquet")
    Image.new("RGB", (2, 2)).save(tmp_path / "logo.png")
    rows, notes = read(tmp_path)
    assert rows == [(None, text) for text in texts]
    assert "1 .png" in notes


def test_broken_metadata_is_an_error(folder):
    (folder / "metadata.jsonl").write_text('{"file_name": "00.png"}\n{"file_name": ')
    with pytest.raises(DataError, match="Line 2"):
        read(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["00.txt", "00.TXT", "00.png.txt"])
def test_a_caption_beside_an_image(folder, name, encoding):
    (folder / name).write_text(CAPTIONS[0], encoding)
    assert read(folder)[0] == captioned([CAPTIONS[0], None, None])


@pytest.mark.parametrize("suffix", ["jfif", "JPE", "avif", "ppm", "tga"])
def test_less_common_suffixes(tmp_path, suffix):
    Image.new("RGB", (8, 8), (200, 100, 0)).save(tmp_path / f"a.{suffix}")
    (record,) = records(tmp_path, [], modalities=["image"])
    assert Medium("image", record["file_name"]).decode(tmp_path, None).getpixel((4, 4)) == pytest.approx(
        (200, 100, 0), abs=4
    )


def ink(colour):
    return np.dstack([np.full((*RAMP.shape, 3), colour), RAMP * 255]).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "values", "grey"),
    [
        ("a.png", (RAMP * 65535).astype(np.uint16), RAMP),
        ("a.tiff", (RAMP * 32768).astype(np.uint16), RAMP / 2),
        ("a.pgm", (RAMP * 65535).astype(np.uint16), RAMP),
        ("a.tiff", RAMP.astype(np.float32) / 2, RAMP / 2),
        ("a.tiff", (RAMP * 4000 - 1000).astype(np.int32), RAMP),
        ("a.png", ink(0), 1 - RAMP),
        ("a.png", ink(255), RAMP),
    ],
    ids=["16-bit PNG", "16-bit TIFF", "16-bit PGM", "float", "signed", "black ink", "white ink"],
)
def test_an_image_looks_as_in_a_viewer(tmp_path, name, values, grey):
    Image.fromarray(values).save(tmp_path / name)
    pixels = np.asarray(Medium("image", name).decode(tmp_path, None), float)
    assert np.abs(pixels - 255 * grey[..., None]).max() < 2


def test_a_huge_image_is_shrunk_and_stays_upright(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_quant_plugin.make.data.images.MAX_PIXELS", 120)
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned by a quarter.
    media.image().save(tmp_path / "a.jpg", exif=exif)
    assert Medium("image", "a.jpg").decode(tmp_path, None).size == (10, 12)


def test_a_strip_that_a_processor_would_blow_up_is_named(tmp_path):
    Image.new("1", (200_000, 1)).save(tmp_path / "strip.png")
    with pytest.raises(DataError, match=r"strip\.png.*200,000 x 1"):
        Medium("image", "strip.png").decode(tmp_path, None)
