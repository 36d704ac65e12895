"""Prepare the process for a vLLM that has no CUDA and no network. `make test-vllm` makes its environment."""

import os
import tempfile

import torch

_HOME = tempfile.TemporaryDirectory()
os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CACHE_ROOT=_HOME.name,
    VLLM_CONFIG_ROOT=_HOME.name,
    VLLM_CONFIGURE_LOGGING="0",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)
# A process that has started threads cannot fork safely.
torch.set_num_threads(1)

if torch.version.cuda is None:
    # Multimodal classes import torchvision, whose Python half expects these from a compiled half that needs CUDA.
    for name in ("nms", "qnms"):
        torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
