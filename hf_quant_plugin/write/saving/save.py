"""Saving a model, whether it is in memory or is being read from files, and checking what was saved."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import custom_object_save

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import same_bits
from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.loading.state import LazyState, first_difference
from hf_quant_plugin.loading.streaming import Opened, open_checkpoint
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.write.runtimes.vllm.converted import warn_if_unserved
from hf_quant_plugin.write.saving.checkpoint_writer import MAX_SHARD_BYTES, write_checkpoint
from hf_quant_plugin.write.saving.model_config import dense_config
from hf_quant_plugin.write.saving.stored_keys import StoredKeys


def current_config(model: Any) -> CompressedConfig | None:
    """The `quantization_config` of the model as it is now. None if it is dense.

    Layers may have been replaced since its own was made, and a model of which only a part was quantized has none.
    """
    known = getattr(getattr(model.config, "quantization_config", None), "checkpoint", None) or CompressedConfig(())
    caches = (module.kv_cache_scheme for module in model.modules() if "kv_cache_scheme" in module.__dict__)
    cache = next(caches, None)
    if cache is None and not any(isinstance(module, PackedModule) for module in model.modules()):
        return None
    return build_config(model, [(group.targets, group.scheme) for group in known.groups], cache, known.ignore)


def save(
    state: LazyState,
    provenance: Provenance,
    folder: Path,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    variant: str | None = None,
) -> dict[str, str]:
    """Write a complete checkpoint. Gives what `write_checkpoint` does."""
    model, quantization = state.model, current_config(state.model)
    settle_ties(model)
    if quantization is None and any(name.endswith(".weight_scale") for name in provenance.unused):
        lost = f"{len(provenance.unused)} tensors that transformers does not load, such as {min(provenance.unused)}"
        warnings.warn(f"The dense model lacks {lost}, since they are quantized.", FallbackWarning, stacklevel=2)
        provenance = replace(provenance, unused={})
    folder.mkdir(parents=True, exist_ok=True)
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)
    config = dense_config(model, provenance.source)
    if quantization is not None:
        config["quantization_config"] = quantization.to_dict()
        warn_if_unserved(model, quantization, provenance)
    if model.can_generate():
        # Its `save_pretrained` refuses settings that load, such as a temperature without sampling.
        (folder / "generation_config.json").unlink(missing_ok=True)
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    layout = StoredKeys(state, provenance.source)
    return write_checkpoint(
        folder, layout.placeholders(), layout.tensors(), config, provenance, max_shard_bytes, variant
    )


def verify(state: LazyState, provenance: Provenance, saved: CheckpointSource) -> Opened:
    """Open what `save` wrote as any reader would, and compare each scheme and tensor with the model's."""
    found = open_checkpoint(saved)
    assert found is not None
    modules = state.model.named_modules(remove_duplicate=False)
    packed = {name: module.scheme for name, module in modules if isinstance(module, PackedModule)}
    schemes = {(name, str(scheme), scheme.format) for name, scheme in packed.items()}
    schemes ^= {(name, str(layer.scheme), layer.scheme.format) for name, layer in found.layers.items()}
    lost = (
        name
        for name, stored in provenance.unused.items()
        if name not in found.unused or not same_bits(stored.read(), found.unused[name].read())
    )
    if where := (min(schemes)[0] if schemes else first_difference(state, found.stored_state()) or next(lost, None)):
        raise CheckpointError(
            f"The written checkpoint does not read back as the model: it differs in {where}. Nothing was published. "
            "If modules were added or replaced after loading, undo that. Otherwise check the disk, and try again."
        )
    return found
