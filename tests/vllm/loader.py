"""vLLM's own config parser, choice of scheme, model classes and weight loader, without its compiled library.

Importing this module patches vLLM: any kernel is accepted, weights are not repacked, and `arithmetic` computes.
"""

import importlib
import pkgutil

import arithmetic
import torch
import vllm.v1.worker.cpu_worker  # noqa: F401  It stubs the calls to an accelerator.
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.quantization import compressed_tensors
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsLinearMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_embedding import (
    CompressedTensorsEmbeddingWNA16Int,
)
from vllm.model_executor.model_loader import get_model
from vllm.platforms import CpuArchEnum, current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

MAX_TOKENS = 128


def _nothing(*args, **kwargs):
    return None


class _AnyKernel:
    __init__ = input_quant_key = process_weights_after_loading = _nothing

    @staticmethod
    def is_monolithic():
        return False


def _patch_platform():
    # On x86 vLLM insists on triton-cpu, which is not on PyPI and which only its model runner uses.
    type(current_platform).get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    AttentionBackendEnum.CPU_ATTN.get_class().supports_kv_cache_dtype = classmethod(lambda cls, dtype: True)
    # Choose schemes as on a Hopper GPU.
    CompressedTensorsConfig._is_fp8_w4a8_sm90 = staticmethod(CompressedTensorsConfig._is_fp8_w4a8)


def _patch_kernel_choice(module):
    for name, value in list(vars(module).items()):
        if name == "choose_mp_linear_kernel":
            setattr(module, name, lambda *_, **__: _AnyKernel)
        elif name.startswith("init_") and name.endswith("_linear_kernel"):
            setattr(module, name, _AnyKernel)
        elif name == "select_wna16_moe_backend":
            setattr(module, name, lambda *_, **__: (module.WNA16MoEBackend.MARLIN, _AnyKernel))
        elif name == "select_humming_moe_experts":
            setattr(module, name, lambda *_, **__: _AnyKernel)
        elif name == "check_moe_marlin_supports_config":
            setattr(module, name, lambda *_, **__: True)
        elif name.startswith("select_") and name.endswith("_moe_backend"):
            setattr(module, name, lambda *_, **__: (None, _AnyKernel))
        elif name.endswith("MoEMethod") and value.__module__ == module.__name__:
            value.apply = arithmetic.experts
            value.process_weights_after_loading = value.get_fused_moe_quant_config = _nothing


def _patch_arithmetic():
    get_scheme_dict = CompressedTensorsConfig.get_scheme_dict

    def remember_scheme(config, layer, *args, **kwargs):
        if found := get_scheme_dict(config, layer, *args, **kwargs):
            layer.found = found
        return found

    CompressedTensorsConfig.get_scheme_dict = remember_scheme
    CompressedTensorsLinearMethod.apply = arithmetic.linear
    CompressedTensorsLinearMethod.process_weights_after_loading = _nothing
    UnquantizedFusedMoEMethod.apply = arithmetic.experts
    UnquantizedFusedMoEMethod.process_weights_after_loading = _nothing
    CompressedTensorsEmbeddingWNA16Int.embedding = arithmetic.embedding
    Attention.forward = arithmetic.attention
    QwenGatedDeltaNetAttention.forward = arithmetic.gated_delta_net
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)


_patch_platform()
_patch_arithmetic()
for info in pkgutil.walk_packages(compressed_tensors.__path__, f"{compressed_tensors.__name__}."):
    if "flydsl" not in info.name and ".transform" not in info.name:  # ROCm only, and rotations
        _patch_kernel_choice(importlib.import_module(info.name))


def preload(architecture):
    """Import a model class now. vLLM would otherwise inspect it in a new process."""
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


class Served:
    """A checkpoint in vLLM's model class, in float32. A process can make only one."""

    def __init__(self, folder, multimodal):
        self.config = EngineArgs(
            model=str(folder),
            dtype="float32",
            language_model_only=multimodal,
            skip_tokenizer_init=True,
            enforce_eager=True,
            compilation_config={"custom_ops": ["none"]},
            distributed_executor_backend="uni",
            max_model_len=MAX_TOKENS,
            max_num_batched_tokens=MAX_TOKENS,
            max_num_seqs=1,
            disable_log_stats=True,
        ).create_engine_config()
        with set_current_vllm_config(self.config), torch.no_grad():
            init_distributed_environment(1, 0, folder.with_suffix(".store").as_uri(), 0, "gloo")
            initialize_model_parallel(1, 1)
            self.model = get_model(vllm_config=self.config)

    @torch.no_grad()
    def logits(self, ids, round_activations):
        """`[tokens]` in, `[tokens, vocabulary]` out."""
        arithmetic.round_activations = round_activations
        positions = torch.arange(len(ids))
        if self.config.model_config.uses_mrope:
            positions = positions.expand(3, -1)
        with set_current_vllm_config(self.config), set_forward_context(None, self.config, num_tokens=len(ids)):
            return self.model.compute_logits(self.model(input_ids=ids, positions=positions, intermediate_tensors=None))
