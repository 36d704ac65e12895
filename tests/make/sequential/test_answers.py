"""The text that a model writes for its own calibration: answers to its rows, or whole rows."""

import pytest
import torch
from support import media, models
from transformers.generation import utils as generation

from hf_quant_plugin import load
from hf_quant_plugin.make.calibration.passes.self_written import generate_rows
from hf_quant_plugin.make.sequential.answers import generate_answers
from hf_quant_plugin.utils.progress import Progress


@pytest.fixture
def logged(monkeypatch):
    """The warnings that `generate` logs."""
    messages = []
    monkeypatch.setattr(generation.logger, "warning", lambda message, *_: messages.append(message))
    return messages


def test_a_models_own_limits_of_length_log_nothing_and_are_kept(tmp_path, logged):
    model = load(media.save_speech_model(tmp_path))
    model.generation_config.update(max_length=20, min_length=2)
    rows = {0: {"input_features": torch.zeros(1, 8, 2 * model.config.max_source_positions)}}
    answers, fallbacks = generate_answers(model, rows, 16, torch.device("cpu"), None, Progress(False))
    assert (list(answers), fallbacks) == ([0], [])
    assert not [message for message in logged if "_length" in message]
    assert (model.generation_config.max_length, model.generation_config.min_length) == (20, 2)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_self_written_rows_ignore_a_models_own_limit_of_length_in_silence(name, logged):
    model = models.tiny(name, models.NARROW)
    model.generation_config.update(max_length=4, eos_token_id=None)
    rows = generate_rows(model, 2, 12, 0)
    assert [row["input_ids"].shape for row in rows] == [(1, 12)] * 2
    assert not [message for message in logged if "_length" in message]
