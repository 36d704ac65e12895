"""Real embedding, reranking, speech and vision models, each by its own measure. Prints one line per run.

`speech` needs `espeak-ng` on the PATH, and `vision` needs scikit-image.
"""

import argparse
from pathlib import Path

import torch
from accuracy import SMALL
from task_media import CLIPS, clip_folder, image_folder
from transformers import AutoProcessor

from hf_quant_plugin import HfQuantConfig, evaluate, load, quantize
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.data.rows import read_rows
from hf_quant_plugin.make.options import Options

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
CLASSIFIER, TRANSLATOR = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "google/flan-t5-small"
WHISPER, VISION = "openai/whisper-tiny", "HuggingFaceTB/SmolVLM-256M-Instruct"


def run(name: str, title: str, scheme: str = "W4A16", held_out=None, tokenizer=None, **options):
    """Quantize a model, print its size and its quality on the `held_out` data, and return it."""
    model = load(name)
    report = quantize(model, scheme, tokenizer=tokenizer, progress=False, **options)
    quality = evaluate(model, dataset=held_out, tokenizer=tokenizer, progress=False)
    print(f"{name}, {scheme}, {title}: {report.bytes_after / 1e6:.1f} MB. {quality}", flush=True)
    return model


def limits(_: argparse.Namespace) -> None:
    """Print the quality of four kinds of text model, rounded to nearest at 4 bits and at 2."""
    for name in (EMBEDDER, RERANKER, CLASSIFIER, TRANSLATOR):
        for scheme in ("W4A16", "W2A16"):
            run(name, "rounded to nearest", scheme, method="rtn")


def text(arguments: argparse.Namespace) -> None:
    """Print the quality of a reranker and an embedder in two presets, with their default settings.

    The last embedder is also loaded by sentence-transformers, whose vectors are compared with the original's.
    """
    from sentence_transformers import SentenceTransformer

    for scheme in ("W4A16", "W8A8"):
        run(RERANKER, "calibrated", scheme)
        run(EMBEDDER, "calibrated", scheme).save_pretrained(arguments.work / scheme)
    models = [SentenceTransformer(str(name)) for name in (arguments.work / "W8A8", EMBEDDER)]
    sentences = ["The harbour was dredged in spring.", "How do leaves breathe?", "def add(a, b): return a + b"]
    cosine = torch.cosine_similarity(*(model.encode(sentences, convert_to_tensor=True) for model in models)).mean()
    packed = sum(hasattr(module, "kernel_name") for module in models[0].modules())
    print(f"SentenceTransformer: {packed} packed layers, cosine similarity {cosine:.4f}")


def speech(arguments: argparse.Namespace) -> None:
    """Print Whisper's quality when calibration gives its decoder a start token, its own output or the transcripts."""
    model, source = load(WHISPER), CheckpointSource.of(WHISPER)
    calibration, held_out = (clip_folder(use, arguments.work) for use in ("calibration", "evaluation"))
    rows = read_rows(model, Options(calibration, num_samples=CLIPS), source.tokenizer(), [], source=source)
    clips = [{"input_features": row["input_features"]} for row in rows]
    start = {"decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id]])}
    routes = {"start token only": [clip | start for clip in clips], "own output": clips, "transcripts": calibration}
    for title, dataset in routes.items():
        run(WHISPER, title, held_out=held_out, dataset=dataset, num_samples=CLIPS)
    run(WHISPER, "transcripts", "W8A8", held_out, dataset=calibration, num_samples=CLIPS)


def vision(arguments: argparse.Namespace) -> None:
    """Print a vision-language model's quality when it is calibrated on chats with their images and without them.

    All runs get the same chats, which the dense model answers. Images are not split into tiles, to save time.
    """
    model, processor = load(VISION, dtype=torch.float32), AutoProcessor.from_pretrained(VISION)
    processor.image_processor.do_image_splitting = False
    calibration, held_out = (image_folder(use, arguments.work) for use in ("calibration", "evaluation"))
    chats = []
    for path in sorted(calibration.iterdir()):
        parts = [{"type": "image", "path": str(path)}, {"type": "text", "text": "Describe this image."}]
        chat = [{"role": "user", "content": parts}]
        options = {"return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=True, **options)
        answer = model.generate(**inputs, max_new_tokens=128, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        words = processor.decode(answer, skip_special_tokens=True)
        chats.append([*chat, {"role": "assistant", "content": [{"type": "text", "text": words}]}])
    without = [[{**turn, "content": turn["content"][-1:]} for turn in chat] for chat in chats]
    texts = [processor.apply_chat_template(chat, tokenize=False) for chat in without]
    for title, dataset in {"images dropped": texts, "with images": chats}.items():
        run(VISION, title, held_out=held_out, tokenizer=processor, dataset=dataset, general_text=False)
    run(VISION, "with images", "W8A8", held_out, processor, dataset=chats)


def int8_backend(arguments: argparse.Namespace) -> None:
    """Print how far the `int8` backend moves a W4A16 model from its results on the exact kernels."""
    folder = arguments.work / "rtn"
    run(SMALL, "rounded to nearest", method="rtn").save_pretrained(folder)
    exact, rounding = (
        load(folder, dtype=torch.float32, quantization_config=HfQuantConfig(backend=name)) for name in ("auto", "int8")
    )
    print(f"The int8 backend against the exact kernels. {evaluate(rounding, exact, progress=False)}")


def main() -> None:
    """Run the part that the command line names."""
    parts = {part.__name__: part for part in (limits, text, speech, vision, int8_backend)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--work", type=Path, default=Path("out", "tasks"))
    arguments = parser.parse_args()
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
