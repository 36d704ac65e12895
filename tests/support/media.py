"""Tiny models with their processors, and images and audio for them."""

import numpy as np
import soundfile
import transformers as tf
from PIL import Image
from support import models
from support.hub import byte_tokenizer

RATE = 160
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
_IMAGES = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}


def save_speech_model(folder):
    """It hears two seconds."""
    model = models.tiny("whisper", vocab_size=257, init_std=0.1, begin_suppress_tokens=None)
    model.save_pretrained(folder)
    extractor = tf.WhisperFeatureExtractor(8, RATE, hop_length=10, chunk_length=2, n_fft=40)
    tf.WhisperProcessor(extractor, byte_tokenizer()).save_pretrained(folder)
    return folder


def save_vision_model(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    models.tiny("llava", models.WIDE | {"vocab_size": 258, "initializer_range": 0.1}).save_pretrained(folder)
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    images = tf.CLIPImageProcessorPil(**_IMAGES)
    tf.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **settings).save_pretrained(folder)
    return folder


def save_image_classifier(folder):
    models.tiny("vit", num_labels=5, initializer_range=0.1).save_pretrained(folder)
    tf.ViTImageProcessorPil(size=_IMAGES["crop_size"]).save_pretrained(folder)
    return folder


def image(seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)).resize((24, 20))


def clip(seed=0, rate=RATE, seconds=1.5):
    """A tone that every rate in use can hold."""
    return (np.sin(2 * np.pi * (10 + 3 * (seed % 16)) * np.arange(int(rate * seconds)) / rate) / 2).astype(np.float32)


def write_images(folder, count=6, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        image(seed).save(folder / f"{seed:02}.png")
    return folder


def write_clips(folder, count=4, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        soundfile.write(folder / f"{seed:02}.wav", clip(seed), RATE, subtype="FLOAT")
    return folder
