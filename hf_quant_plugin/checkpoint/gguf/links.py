"""Which tensors of a model make up each tensor of its GGUF file, and how. Only shapes are needed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_quant_plugin.checkpoint.gguf.architecture import Architecture, Rule
from hf_quant_plugin.checkpoint.gguf.table import architecture_of
from hf_quant_plugin.errors import UnsupportedError
from hf_quant_plugin.nn.linear import is_conv1d
from hf_quant_plugin.nn.packed import PackedModule

_CACHE_SCALE = re.compile(r"[qkv]_(global_)?(scale|zero_point)")
_IN_A_BLOCK = re.compile(r"(?:layers|h)\.(\d+)\.(.*)")


@dataclass
class Link:
    """One tensor of a model, or the same tensor of each of its experts, with its form in a GGUF file."""

    #: The names in the file. Several each hold an equal share of the rows.
    names: tuple[str, ...]
    rule: Rule
    config: PreTrainedConfig
    #: The shape of one of the model's tensors, with the outputs first.
    shape: tuple[int, ...]
    #: Whether a dense model holds the tensor with its inputs first, as a Conv1D does.
    is_transposed: bool
    #: Whether the tensors belong to experts, which the file stacks along a first dimension.
    is_stacked: bool
    #: The last part of the tensors' names in the model, such as `weight`.
    leaf: str
    #: The paths of the modules that hold the tensors.
    paths: list[str] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        """The names of the model's tensors."""
        return [f"{path}.{self.leaf}" for path in self.paths]

    @property
    def file_shape(self) -> tuple[int, ...]:
        """The shape of each of the file's tensors."""
        rows, *others = self.rule.shape(self.config, self.shape) if self.rule.shape else self.shape
        shape = (rows // len(self.names), *others)
        return (len(self.paths), *shape) if self.is_stacked else shape

    @property
    def is_matrix(self) -> bool:
        """Whether the file may hold the tensor in a type other than float32."""
        return len(self.shape) == 2 and not (self.rule.is_float32 or self.rule.shape)

    def row_order(self) -> Tensor | None:
        """The model's row for each of the file's, or None if they are in the same order."""
        return self.rule.rows and self.rule.rows(self.config, self.shape[0])

    def column_order(self) -> Tensor | None:
        """The model's column for each of the file's, or None if they are in the same order."""
        if self.rule.columns is None:
            return None
        order = self.rule.columns(self.config, self.shape[1])
        return None if torch.equal(order, torch.arange(len(order))) else order

    def column_run(self) -> int:
        """The length of the runs of columns that stay together in the file. It is the row's if no column moves."""
        order = self.column_order()
        return self.shape[1] if order is None else int((order.diff() != 1).nonzero()[0]) + 1


def link_tensors(model: PreTrainedModel, row: Architecture | None = None) -> list[Link]:
    """The links for all tensors of a language model whose experts are split. A tensor without a place is refused.

    Any vision tower is left out. The head is included even if it is tied.
    """
    row = row or architecture_of(model)
    config = model.config.get_text_config()
    links: dict[tuple[str, ...], Link] = {}
    for path, inner, module in _modules(model):
        block = _IN_A_BLOCK.fullmatch(f"{inner}.")
        prefix, within = (f"blk.{block[1]}.", block[2]) if block else ("", f"{inner}.".lstrip("."))
        within = re.sub(r"\.\d+\.", ".*.", within)
        for leaf, tensor in _tensors(module):
            rule, ending = _rule_for(row, within, leaf)
            if rule is None:
                raise UnsupportedError(f"llama.cpp's {row.name} has no place for {path}. Write a folder instead.")
            stems = (rule.names,) if isinstance(rule.names, str) else rule.names
            names = tuple(prefix + stem + ending for stem in stems)
            if names not in links:
                is_transposed = leaf == "weight" and (is_conv1d(module) or getattr(module, "transposed", False))
                shape = tuple(tensor.shape)[:: -1 if is_transposed else 1]
                links[names] = Link(names, rule, config, shape, is_transposed, "*" in within, leaf)
            links[names].paths.append(path)
    return list(links.values())


def _modules(model: PreTrainedModel) -> Iterator[tuple[str, str, nn.Module]]:
    """The path in the model, the path in the decoder and the module itself, for the decoder's modules and the head."""
    paths = {module: path for path, module in model.named_modules()}
    decoder = model.get_decoder()
    for inner, module in decoder.named_modules():
        yield paths[module], inner, module
    if (head := model.get_output_embeddings()) is not None:
        yield paths[head], "lm_head", head


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The name and the value of each of a module's own stored tensors, apart from the scales of a quantized cache."""
    yield from module.named_parameters(recurse=False)
    if isinstance(module, PackedModule):
        yield "weight", module.weight
        return
    for leaf, buffer in module.named_buffers(recurse=False):
        if leaf not in module._non_persistent_buffers_set and not _CACHE_SCALE.fullmatch(leaf):
            yield leaf, buffer


def _rule_for(row: Architecture, module: str, leaf: str) -> tuple[Rule | None, str]:
    """The rule for a tensor of the module whose key, with a dot, is `module`, and what follows the rule's names."""
    rule, ending = row.tensors.get(module + leaf), ""
    if rule is None and leaf in ("weight", "bias"):
        rule, ending = "output" if module == "lm_head." else row.tensors.get(module[:-1]), f".{leaf}"
    return Rule(rule) if isinstance(rule, str) else rule, ending


def column_runs(model: PreTrainedModel) -> dict[str, int]:
    """For each layer whose columns a GGUF file reorders, the length of the runs that move together, by its path.

    Such a layer can be written only in the types whose blocks divide that length.
    """
    links = (link for link in link_tensors(model) if link.column_order() is not None)
    return {path: link.column_run() for link in links for path in link.paths}
