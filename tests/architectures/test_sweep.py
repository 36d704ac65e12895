"""The default recipe on a tiny model of each architecture: it quantizes, saves, reloads and generates.

A type is skipped if transformers itself cannot build, run, save and reload its tiny dense model.
"""

import contextlib
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import architectures
from support.models import distance

from hf_quant_plugin import HfQuantConfig, quantize
from hf_quant_plugin.cli import main


def token_ids(rows, length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, architectures.VOCABULARY - 8, (rows, length), generator=generator)


ROWS = list(token_ids(4, 48, seed=0))


@torch.no_grad()
def logits(model):
    ids = token_ids(2, 24, seed=1)
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder).logits.float()


@torch.no_grad()
def generate(model, follow=None):
    """The tokens and each step's logits for a padded batch. With `follow`, the model is made to write those tokens."""
    mask = torch.ones(3, 14, dtype=torch.long)
    mask[1, :3] = mask[2, :9] = 0
    inputs = {"input_ids": token_ids(3, 14, seed=2) * mask, "attention_mask": mask}
    if not model.can_generate() or type(model).__name__.endswith("MaskedLM"):
        return None, model(**inputs).logits.float()[mask.bool()]

    def force(seen, scores):
        return torch.full_like(scores, -1e9).scatter(1, follow[:, seen.shape[1], None], 0.0)

    output = model.generate(
        **inputs,
        max_new_tokens=10,
        do_sample=False,
        num_beams=1,
        eos_token_id=None,
        forced_eos_token_id=None,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        logits_processor=None if follow is None else [force],
    )
    return output.sequences, torch.stack(output.logits, 1).float().flatten(0, 1)


@contextlib.contextmanager
def routing(choices, replay=False):
    """Record the choices of top-k, or replay them: a near tie of two experts may fall either way on a tiny change."""
    stock, recorded = torch.topk, iter(list(choices))

    def topk(scores, k, dim=-1, *args, **kwargs):
        found = stock(scores, k, dim, *args, **kwargs)
        if not replay:
            choices.append(found.indices.clone())
            return found
        chosen = next(recorded)
        return type(found)((scores.gather(dim, chosen), chosen.clone()))

    with mock.patch.object(torch, "topk", topk), mock.patch.object(torch.Tensor, "topk", topk):
        yield


def dense_model(model_type, folder):
    """The tiny model as transformers reloads it from `folder`."""
    try:
        built = architectures.build(model_type)
        expected = logits(built)
        built.save_pretrained(folder)
        model = architectures.auto_class(model_type).from_pretrained(folder)
        is_sound = expected.isfinite().all() and distance(logits(model), expected) < 1e-4
    except Exception as error:
        pytest.skip(f"no tiny dense model: {error!r:.140}")
    if not is_sound:
        pytest.skip("the tiny dense model does not survive a save and a load")
    return model


def can_generate(model):
    try:
        return bool(generate(model)[1].isfinite().all())
    except Exception:
        return False


def error_of(model, dense_logits, choices):
    with routing(choices, replay=True):
        return distance(logits(model), dense_logits)


def assert_generates_as_the_reference(auto, folder):
    with routing(choices := []):
        tokens, steps = generate(auto.from_pretrained(folder))
    reference = auto.from_pretrained(folder, quantization_config=HfQuantConfig(backend="reference"))
    for form in ("reference", "dequantized"):
        if form == "dequantized":
            reference.dequantize()
        with routing(choices, replay=True):
            expected = generate(reference, tokens)[1]
        assert ((steps - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 5e-3, form


def assert_the_command_writes_the_same(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row.tolist()}) + "\n" for row in ROWS))
    arguments = ["quantize", tmp_path / "dense", "-o", tmp_path / "command", "-d", tmp_path / "rows.jsonl", "-q"]
    assert main([str(argument) for argument in arguments]) == 0
    folders = tmp_path / "command", tmp_path / "packed"
    # Codes must be equal, and float32 values equal up to the order of summation.
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in folders), rtol=1e-4, atol=1e-7)
    written, saved = (json.loads((folder / "config.json").read_text())["quantization_config"] for folder in folders)
    assert written == saved


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", architectures.MODEL_TYPES)
def test_the_default_recipe(model_type, tmp_path):
    auto, model = architectures.auto_class(model_type), dense_model(model_type, tmp_path / "dense")
    with routing(choices := []):
        dense_logits = logits(model)
    generates = can_generate(model)

    report = quantize(model, dataset=ROWS, progress=False)
    if not (error := error_of(model, dense_logits, choices)) < 0.2:
        # Some random models are chaotic, so plain rounding of the same layers sets the limit.
        control = auto.from_pretrained(tmp_path / "dense")
        recipe = {"QuantizationModifier": {"scheme": "W4A16", "targets": [layer.name for layer in report.layers]}}
        quantize(control, recipe, progress=False)
        assert error < 1.5 * error_of(control, dense_logits, choices)

    model.save_pretrained(tmp_path / "packed")
    assert distance(logits(auto.from_pretrained(tmp_path / "packed")), logits(model)) < 1e-5
    if generates:
        assert_generates_as_the_reference(auto, tmp_path / "packed")
    if model_type in architectures.POPULAR + architectures.OTHER_POPULAR:
        assert_the_command_writes_the_same(tmp_path)
