"""Finding images and audio in a record, and decoding them."""

import base64
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from hf_quant_plugin.errors import DataError
from hf_quant_plugin.make.data.images import as_rgb

Kind = Literal["image", "audio"]
_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "image": (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".apng", ".webp", ".avif", ".bmp", ".gif"),
        *(".tif", ".tiff", ".pbm", ".pgm", ".ppm", ".pnm", ".tga"),
    ),
    "audio": (".wav", ".wave", ".w64", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aiff", ".aif", ".aifc", ".caf"),
}
#: The keys under which a part of a chat's message may hold its image or audio.
_PART_KEYS = ("image", "audio", "image_url", "audio_url", "input_audio", "url", "path", "base64")


def kind_of(value: Any) -> Kind | None:
    """Whether a value is an "image" or "audio", or None if it is neither.

    The value may be an object in memory, a file's name, or what `datasets` holds in an Image or Audio column.
    """
    if isinstance(value, Image.Image):
        return "image"
    if hasattr(value, "get_all_samples") or (isinstance(value, Mapping) and value.get("array") is not None):
        return "audio"
    if isinstance(value, np.ndarray):
        if value.ndim == 3:
            return "image"
        return "audio" if value.ndim == 1 and value.dtype.kind == "f" else None
    if isinstance(value, Mapping) and value.keys() <= {"bytes", "path"}:
        return kind_of(value.get("path")) or kind_of(value.get("bytes"))
    if isinstance(value, bytes):
        return "audio" if value[8:12] == b"WAVE" or value.startswith((b"fLaC", b"OggS", b"ID3")) else "image"
    if isinstance(value, str | os.PathLike) and "\n" not in (name := os.fspath(value).strip().lower()):
        return next((kind for kind, suffixes in _SUFFIXES.items() if name.endswith(suffixes)), None)
    return None


@dataclass(frozen=True)
class Medium:
    """An image or a clip that has not been decoded."""

    kind: Kind
    #: The object, bytes or name. It is None for a chat's placeholder, which stands for the record's next medium.
    value: Any

    @classmethod
    def of_part(cls, part: Mapping[str, Any]) -> "Medium | None":
        """The image or clip in one part of a chat message, or None if the part is text.

        The part may have the form of transformers or that of OpenAI.
        """
        kind = next((kind for kind in _SUFFIXES if kind in str(part.get("type") or part.keys())), None)
        key = next((key for key in _PART_KEYS if part.get(key) is not None), None)
        value = part[key] if key else None
        if isinstance(value, Mapping) and not value.keys().isdisjoint({"url", "data"}):
            value = value.get("url") or f"data:,{value.get('data')}"
        if kind is None:
            return None
        return cls(kind, f"data:,{value}" if key == "base64" else value)

    def decode(self, folder: Path | None, rate: int | None) -> Any:
        """The medium as an RGB image, or as mono samples at the sampling rate `rate`.

        Relative paths start from `folder`. Without a folder, the data is from the Hub, and its paths are not followed.
        """
        try:
            return self._image(folder) if self.kind == "image" else self._audio(folder, rate)
        except DataError:
            raise
        except Exception as error:  # Each decoder and file system raises its own errors.
            cause = str(error)[:200] or type(error).__name__
            raise DataError(f"The {self} cannot be read ({cause}). Correct or remove it.") from None

    def __str__(self) -> str:
        name = self.value.get("path") if isinstance(self.value, Mapping) else self.value
        return f"{self.kind} {name!s:.200}"

    def _image(self, folder: Path | None) -> Image.Image:
        image = Image.fromarray(self.value) if isinstance(self.value, np.ndarray) else self.value
        image = image if isinstance(image, Image.Image) else Image.open(self._content(folder))
        return as_rgb(image)

    def _audio(self, folder: Path | None, rate: int | None) -> np.ndarray:
        import soundfile
        import soxr

        if isinstance(self.value, np.ndarray):
            samples, own = self.value, rate
        elif hasattr(self.value, "get_all_samples") or (isinstance(self.value, Mapping) and "array" in self.value):
            samples, own = np.asarray(self.value["array"], np.float32), self.value["sampling_rate"]
        else:
            samples, own = soundfile.read(self._content(folder), dtype="float32")
        if not samples.size:
            raise ValueError("it is empty")
        samples = samples.mean(np.argmin(samples.shape)) if samples.ndim == 2 else samples
        return np.asarray(soxr.resample(samples, own, rate) if rate and own != rate else samples, np.float32)

    def _content(self, folder: Path | None) -> io.BytesIO:
        """The encoded bytes of the medium, from memory, from a `data:` URL, from a file or from an address."""
        import fsspec

        value = self.value.get("bytes") or self.value["path"] if isinstance(self.value, Mapping) else self.value
        if isinstance(value, bytes):
            return io.BytesIO(value)
        if (name := os.fspath(value).strip()).startswith("data:"):
            return io.BytesIO(base64.b64decode(name.rpartition(",")[2]))
        if folder is None and not (name.startswith("hf://") and "::" not in name):
            raise DataError(
                f"The data names the {self.kind} {name!r:.200}. Paths and addresses in a data set from the Hub are "
                "not followed; download it, and pass the folder."
            )
        if folder is not None and "://" not in name:
            return io.BytesIO((folder / Path(name).expanduser()).read_bytes())
        with fsspec.open(name, expand=False) as file:
            return io.BytesIO(file.read())


def media_in(record: Any) -> dict[str, list[Medium]]:
    """The images and clips of a record, by the name of their column.

    A record that is itself an image or a clip has the empty name.
    """
    columns = record if isinstance(record, Mapping) and kind_of(record) is None else {"": record}
    lists = {str(name): value if isinstance(value, list | tuple) else [value] for name, value in columns.items()}
    found = {name: [Medium(kind, v) for v in values[:64] if (kind := kind_of(v))] for name, values in lists.items()}
    return {name: media for name, media in found.items() if media}
