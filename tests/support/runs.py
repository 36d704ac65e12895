"""Recipes, and the ways to run and compare that the tests of big models share."""

import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.models import token_rows

from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.make.oneshot import streamed
from hf_quant_plugin.make.options import Options


def recipe(modifier="QuantizationModifier", scheme="W8A16", **more):
    settings = {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": scheme, **more}
    return {"stage": {"default_modifiers": {modifier: settings}}}


def smoothed(then=None):
    later = then["stage"]["default_modifiers"] if then else {}
    return {"stage": {"default_modifiers": {"SmoothQuantModifier": {}, **later}}}


NEAREST = recipe()


def prepare(source, output, recipe="W4A16", overwrite=False, max_shard_size="5GB", **options):
    options = Options(**{"dataset": token_rows(), "progress": False, **options})
    return streamed.prepare(CheckpointSource.of(source), output, recipe, options, overwrite, max_shard_size)


def run(source, output, *args, finish=None, **kwargs):
    return streamed.run(prepare(source, output, *args, **kwargs), finish=finish)


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def assert_same_checkpoint(folder, expected):
    found, wanted = tensors_in(folder), tensors_in(expected)
    assert wanted
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), name
    for name in ("config.json", "generation_config.json"):
        texts = [path.read_text() if path.exists() else "null" for path in (folder / name, expected / name)]
        assert json.loads(texts[0]) == json.loads(texts[1]), name


def rewrite(folder, change):
    """`change` edits the dict of tensors in place, or returns another."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors) or tensors, folder / "model.safetensors", {"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


class Child:
    """`work` in a forked process with one thread. Forking spares each one the import of torch."""

    def __init__(self, work):
        if "fork" not in multiprocessing.get_all_start_methods():
            pytest.skip("needs fork")
        context = multiprocessing.get_context("fork")
        self._pipe, sender = context.Pipe(duplex=False)

        def main():
            torch.set_num_threads(1)
            try:
                sender.send(work())
            except BaseException as error:
                error.add_note(traceback.format_exc())
                sender.send(error)

        self.process = context.Process(target=main, daemon=True)
        self.process.start()
        sender.close()

    def result(self):
        """What `work` returned or raised, or KILLED."""
        try:
            assert self._pipe.poll(300), "the child hangs"
            return self._pipe.recv()
        except EOFError:
            return KILLED
        finally:
            self.process.kill()
            self.process.join()


KILLED = "killed"


def signal_at(step, number=signal.SIGKILL, events=("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir")):
    """Send this process a signal just before its `step`-th operation on a file. It cannot be undone."""
    steps = itertools.count()
    sys.addaudithook(lambda event, _: event in events and next(steps) == step and os.kill(os.getpid(), number))


def on_ranks(size, work):
    """The result of `work(rank)` in each of `size` processes that are set up as torchrun would."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def start(rank):
        os.environ.update(WORLD_SIZE=str(size), RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        return work(rank)

    return [child.result() for child in [Child(partial(start, rank)) for rank in range(size)]]
