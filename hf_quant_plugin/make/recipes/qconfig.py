"""Reading Neural Compressor's `qconfig.json` as a recipe. Every option is honoured, or refused by name."""

from typing import Any, Literal

from pydantic import Field

from hf_quant_plugin.checkpoint.qconfig import GridOptions, quantized_entries
from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.make.algorithms.modifier import Modifier
from hf_quant_plugin.make.algorithms.rtn import Rtn
from hf_quant_plugin.make.algorithms.settings import Names, Strict
from hf_quant_plugin.make.algorithms.teq import Teq
from hf_quant_plugin.make.recipes.messages import validate

_HEADS = ("lm_head", "embed_out", "output_layer")
#: The options that become fields of the same names in the modifier.
_MODIFIER_FIELDS = {name for name in Rtn.model_fields if "double_quant" in name} | {"use_full_range"}


class _LayerOptions(Strict, GridOptions):
    """All options of one layer in a qconfig, with Neural Compressor's defaults."""

    use_full_range: bool = False
    use_mse_search: bool = False
    use_layer_wise: bool = False
    use_double_quant: bool = False
    double_quant_dtype: Literal["int"] = "int"
    double_quant_bits: int = 8
    double_quant_use_sym: bool = True
    double_quant_group_size: int = 256
    quant_lm_head: bool = False
    absorb_to_layer: dict[str, Names] = Field(default_factory=dict)
    folding: bool = True
    # Neural Compressor's own bookkeeping, which has no effect here.
    model_path: Any = Field(None, exclude=True)
    non_tunable_params: Any = Field(None, exclude=True)
    white_list: Any = Field(None, exclude=True)


def read_qconfig(data: dict[str, Any]) -> list[Modifier]:
    """The modifiers that a qconfig asks for: one for each distinct set of options, with its layers as targets."""
    alike: dict[tuple[str, str], tuple[_LayerOptions, list[str]]] = {}
    for name, algorithm, raw in quantized_entries(data, RecipeError):
        if algorithm not in ("teq", "rtn"):
            raise RecipeError(f"{name} asks for {algorithm}; a qconfig may use teq or rtn.")
        options = validate(_LayerOptions, raw, f"{name}.{algorithm}")
        if options.quant_lm_head or name.rpartition(".")[2] not in _HEADS:
            alike.setdefault((algorithm, options.model_dump_json()), (options, []))[1].append(name)
    return [_modifier(algorithm, options, names) for (algorithm, _), (options, names) in alike.items()]


def _modifier(algorithm: str, options: _LayerOptions, names: list[str]) -> Modifier:
    """The RTN or TEQ modifier that quantizes the named layers with these options."""
    where = f"{names[0]}.{algorithm}"
    weights = {**options.quant_args(), "observer": "mse" if options.use_mse_search else None}
    fields = options.model_dump(include=_MODIFIER_FIELDS)
    fields["config_groups"] = {"group_0": {"targets": names, "weights": weights}}
    if algorithm == "rtn":  # For RTN, use_layer_wise asks for what the runner always does.
        if options.absorb_to_layer:
            raise RecipeError(f"{where}: absorb_to_layer is for teq; remove it.")
        return validate(Rtn, fields, where)
    if options.use_layer_wise:
        raise RecipeError(f"{where}: use_layer_wise cannot be true, since TEQ trains the whole model; set it to false.")
    pairs = [[balance, smooth] for smooth, balance in options.absorb_to_layer.items() if balance != [smooth]]
    return validate(Teq, {**fields, "folding": options.folding, "mappings": pairs or None}, where)
