"""The answers that a model writes to complete its calibration rows."""

import torch
from support import media
from transformers.generation import utils as generation

from hf_quant_plugin import load
from hf_quant_plugin.make.sequential.answers import generate_answers
from hf_quant_plugin.utils.progress import Progress


def test_a_models_own_limits_of_length_log_nothing_and_are_kept(tmp_path, monkeypatch):
    model = load(media.save_speech_model(tmp_path))
    model.generation_config.update(max_length=20, min_length=2)
    logged = []
    monkeypatch.setattr(generation.logger, "warning", lambda message, *_: logged.append(message))
    rows = {0: {"input_features": torch.zeros(1, 8, 2 * model.config.max_source_positions)}}
    answers, fallbacks = generate_answers(model, rows, 16, torch.device("cpu"), None, Progress(False))
    assert (list(answers), fallbacks) == ([0], [])
    assert not [message for message in logged if "_length" in message]
    assert (model.generation_config.max_length, model.generation_config.min_length) == (20, 2)
