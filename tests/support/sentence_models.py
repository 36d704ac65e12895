"""Tiny encoders, as transformers and sentence-transformers save them."""

import torch
import transformers as tf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.hub import byte_tokenizer


def save_bert(folder, cls="BertModel", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    getattr(tf, cls)(tf.BertConfig(vocab_size=257, initializer_range=0.2, **sizes, **settings)).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "<eos>", None
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, mode="mean", dense=False):
    steps = [modules.Transformer(str(save_bert(folder / "plain"))), modules.Pooling(64, mode)]
    steps += [modules.Dense(steps[1].get_embedding_dimension(), 16), modules.Normalize()] * dense
    SentenceTransformer(modules=steps).save(str(folder / "embedder"))
    return folder / "embedder"
