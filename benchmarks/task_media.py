"""The clips and the images on which tasks.py calibrates and measures. They need eSpeak NG and scikit-image."""

import shutil
import subprocess
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

CLIPS = 16
_WORDS = 45
#: For calibrating and for measuring: a chapter of Python's language reference, and the voices that read it.
_READINGS = {
    "calibration": ("execmodel", ("en-us", "en-gb+f3", "en-gb-scotland", "en-us+f2")),
    "evaluation": ("objects", ("en-gb-x-rp", "en-us+f4", "en-029", "en-gb+m3")),
}
_IMAGES = {
    "calibration": "astronaut brick camera cell chelsea coins grass horse hubble_deep_field logo page retina",
    "evaluation": "clock_motion coffee color gravel ihc moon motorcycle_left phantom rocket text",
}


def clip_folder(use: str, work: Path) -> Path:
    """A folder under `work` with the clips for "calibration" or for "evaluation", and their transcripts."""
    folder = work / f"clips-{use}"
    folder.mkdir(parents=True, exist_ok=True)
    chapter, voices = _READINGS[use]
    words = [word for word in topics[chapter].split() if word.rstrip(".,").isalpha()]
    for index in range(CLIPS):
        transcript = folder / f"{index:02}.txt"
        transcript.write_text(" ".join(words[index * _WORDS :][:_WORDS]), encoding="utf-8")
        voice = voices[index % len(voices)]
        subprocess.run(["espeak-ng", "-v", voice, "-f", transcript, "-w", transcript.with_suffix(".wav")], check=True)
    return folder


def image_folder(use: str, work: Path) -> Path:
    """A folder under `work` with scikit-image's samples for "calibration" or for "evaluation"."""
    folder = work / f"images-{use}"
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(str(files("skimage")), "data").iterdir():
        if path.suffix in (".png", ".jpg") and path.stem in _IMAGES[use].split():
            shutil.copy(path, folder)
    return folder
