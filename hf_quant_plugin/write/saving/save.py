"""Saving a model, whether it is in memory or is being read from files, and checking what was saved."""

import warnings
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from hf_quant_plugin.checkpoint.provenance import Provenance
from hf_quant_plugin.checkpoint.quantization_config import build_config
from hf_quant_plugin.checkpoint.source import CheckpointSource
from hf_quant_plugin.checkpoint.tensors import same_bits
from hf_quant_plugin.errors import CheckpointError, FallbackWarning
from hf_quant_plugin.formats.compressed_tensors import CompressedConfig
from hf_quant_plugin.loading.state import LazyState, first_difference
from hf_quant_plugin.loading.streaming import StreamedModel, open_checkpoint
from hf_quant_plugin.modeling.ties import settle_ties
from hf_quant_plugin.nn.packed import PackedModule
from hf_quant_plugin.nn.quantized_cache import kv_cache_scheme_of
from hf_quant_plugin.write.runtimes.table import servers
from hf_quant_plugin.write.saving.checkpoint_writer import MAX_SHARD_BYTES, write_checkpoint
from hf_quant_plugin.write.saving.model_config import dense_config
from hf_quant_plugin.write.saving.stored_keys import StoredKeys


def current_config(model: PreTrainedModel) -> CompressedConfig | None:
    """The `quantization_config` that describes the model as it is now, or None if the model is dense.

    The model's own config may not do: layers may have been replaced since it was made, and a model of which only a part
    was quantized has none.
    """
    known = getattr(getattr(model.config, "quantization_config", None), "checkpoint", None) or CompressedConfig(())
    cache = next(filter(None, map(kv_cache_scheme_of, model.modules())), None)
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
    """Write a model's state to a folder as a complete checkpoint, and return the digests of the copied files."""
    model = state.model
    quantization = current_config(model)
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
        _warn_if_unserved(model, quantization, provenance)
    if model.can_generate():
        # The generation config's `save_pretrained` refuses settings that load, such as a temperature without sampling.
        (folder / "generation_config.json").unlink(missing_ok=True)
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
    layout = StoredKeys(state, provenance.source)
    return write_checkpoint(
        folder, layout.placeholders(), layout.tensors(), config, provenance, max_shard_bytes, variant
    )


def _warn_if_unserved(model: PreTrainedModel, config: CompressedConfig, provenance: Provenance) -> None:
    """Warn if a server cannot load a checkpoint that was converted from another tool's format.

    A model that this package quantized needs no warning, since its card has the verdict.
    """
    declared = provenance.source.declared if provenance.source else None
    if declared is None or not declared.is_foreign or provenance.recipe is not None:
        return
    for server in servers():
        if warning := server.conversion_warning(model, config):
            warnings.warn(
                f"The codes and scales were saved as they are, and this plugin reads them, but {warning} Serve the "
                "original checkpoint, or make another from it with `hf-quant quantize`.",
                FallbackWarning,
                stacklevel=2,
            )


def verify(state: LazyState, provenance: Provenance, saved: CheckpointSource) -> StreamedModel:
    """Open a saved checkpoint as any reader would and return it, or raise if a scheme or tensor is not the model's."""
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
    if schemes:
        where: str | None = min(schemes)[0]
    else:
        where = first_difference(state, found.stored_state()) or next(lost, None)
    if where:
        raise CheckpointError(
            f"The written checkpoint does not read back as the model: it differs in {where}. Nothing was published. "
            "If modules were added or replaced after loading, undo that. Otherwise check the disk, and try again."
        )
    return found
