"""A run that fails leaves the model as it was."""

import pytest
import torch
import transformers as tf
from support import models

from hf_quant_plugin import DataError, quantize


def test_rwkv_goes_on_rescaling_its_weights():
    torch.manual_seed(0)
    config = tf.RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2, rescale_every=1)
    model = tf.RwkvForCausalLM(config).eval()
    expected = models.logits(model)
    with pytest.raises(DataError):
        quantize(model, dataset=[[5, 9999]], progress=False)
    assert model.config.rescale_every == 1
    assert torch.equal(models.logits(model), expected)
