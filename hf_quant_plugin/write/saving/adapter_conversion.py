"""Writing an adapter rescaled for a folded checkpoint, for runtimes that apply an adapter as it is stored."""

from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import save_file
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from hf_quant_plugin.checkpoint.adapter_source import AdapterSource
from hf_quant_plugin.checkpoint.copying import read_auxiliary
from hf_quant_plugin.checkpoint.provenance import repositories_behind, source_folders
from hf_quant_plugin.checkpoint.report import CONVERSION_FILE
from hf_quant_plugin.checkpoint.source import PathArgument
from hf_quant_plugin.checkpoint.tensors import open_files
from hf_quant_plugin.errors import CheckpointError
from hf_quant_plugin.loading.adapters.fingerprints import fingerprint_of, note_fingerprint
from hf_quant_plugin.loading.adapters.fold_factors import is_in_block, layers_of
from hf_quant_plugin.loading.adapters.trained_on import TrainedOn
from hf_quant_plugin.loading.auto import load_adapters_base
from hf_quant_plugin.loading.history import folds_of
from hf_quant_plugin.loading.rescale_adapter import adapters_folds, places_in, rescale_adapter
from hf_quant_plugin.utils.files import file_digest, read_json, replace_file, write_json
from hf_quant_plugin.write.saving.staging import Staging


@dataclass(frozen=True)
class ConvertedAdapter:
    """The result of `convert_adapter`: the folder that was written, and whether the adapter had to be rescaled."""

    output: Path
    #: Whether the tensors changed. They do not if the adapter fitted its base as it was.
    rescaled: bool


def convert_adapter(source: AdapterSource, output: PathArgument, overwrite: bool = False) -> ConvertedAdapter:
    """Write the adapter as if it had been trained on `source.base`. The folder appears whole or not at all.

    The folder gets the base's fold record, so the plugin does not rescale the adapter a second time.
    """
    with Staging(output, source_folders(source), overwrite) as staging:
        config_file, weights_file = source.adapter_files
        config = read_json(config_file)
        tensors = {name: stored.read().clone() for name, stored in open_files([weights_file]).items()}
        model = load_adapters_base(source, "reference")
        layers = layers_of(model)
        for key, place in places_in(model, tensors).items():
            if is_in_block(place.layer) and place.layer not in layers:
                raise CheckpointError(
                    f"{source.base.name} has no layer for the adapter's {key:.200}. "
                    "Give --base-model a checkpoint of the model that the adapter was trained on."
                )
        folds = folds_of(model)
        rescaled = rescale_adapter(model, tensors, config, adapters_folds(model, TrainedOn.read(source), folds), folds)

        draft = staging.draft()
        save_file(rescaled, draft / ADAPTER_SAFE_WEIGHTS_NAME, {"format": "pt"})
        folds.save(draft)
        base = {"base_model_name_or_path": source.base.location["name"], "revision": source.base.commit}
        write_json(draft / ADAPTER_CONFIG_NAME, config | base)
        copies = {}
        for name, content in read_auxiliary(source.folder).items():
            if not (draft / name).exists():
                replace_file(draft / name, content)
                copies[name] = file_digest(draft / name)
        record = {"version": 1, "from": "adapter", "to": "adapter", "copied_files": copies}
        write_json(draft / CONVERSION_FILE, record | {"made_from": repositories_behind(source)})
        staging.publish()
    # A caller may load the file's tensors itself, without the fold record beside them.
    note_fingerprint(fingerprint_of(rescaled), folds)
    return ConvertedAdapter(staging.output, rescaled is not tensors)
