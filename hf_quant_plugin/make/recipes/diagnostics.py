"""Notes on where a plan does not do what its recipe seems to ask: entries without effect, and weights left dense."""

from collections.abc import Iterator, Sequence

from torch import nn

from hf_quant_plugin.errors import RecipeError
from hf_quant_plugin.make.recipes.index import ModuleIndex
from hf_quant_plugin.make.recipes.plan import Plan
from hf_quant_plugin.modeling.blocks import ancestors, find_blocks
from hf_quant_plugin.modeling.embeddings import find_head, token_tables
from hf_quant_plugin.nn.linear import is_packable
from hf_quant_plugin.utils.wording import some

#: Weights that cannot be packed are reported from this share of the model's bytes on.
_NOTABLE_SHARE = 0.01
#: A dense embedding and head get a note if they are more than this share of the result.
_LARGE_TABLES = 0.25


def diagnose(plan: Plan, index: ModuleIndex, model: nn.Module, ignored: Sequence[tuple[str, list[str]]]) -> None:
    """Add notes and fallbacks to a plan about `ignore` entries that miss, and about weights that cannot be packed.

    `ignored` has each modifier's name and its `ignore` entries, as the user wrote them.
    """
    for modifier, entries in ignored:
        matched = index.select(entries)
        used = {entry for found in matched.values() for entry in found}
        unmatched = [entry for entry in dict.fromkeys(entries) if entry not in used]
        for entry in unmatched:
            # No module's name holds a space, and only a pattern may hold a comma.
            parts = (entry if entry.startswith("re:") else entry.replace(",", " ")).replace(", ", " ").split()
            if len(parts) > 1:
                raise RecipeError(
                    f"{modifier}: the ignore entry {entry!r:.200} is one string, and matches nothing. "
                    f"Write a list: ignore: [{', '.join(map(repr, parts[:4]))}]."
                )
        if unmatched:
            plan.notes.append(f"{modifier}: these ignore entries match nothing: {some(map(repr, unmatched))}.")
        if parents := list(_ignored_parents(plan, modifier, matched)):
            plan.fallbacks.append(
                f"{modifier}: ignore matches {some(parents)}, but not the layers inside, which are quantized. "
                f"To leave them dense, write 're:{parents[0]}\\..*'."
            )
    if plan.layers and (message := _unpackable(plan, index, model)):
        plan.fallbacks.append(message)


def _ignored_parents(plan: Plan, modifier: str, matched: dict[str, list[str]]) -> Iterator[str]:
    """The modules that `ignore` matches although the modifier quantizes layers inside them.

    As in llm-compressor, an entry matches a module and not its children.
    """
    layers = (name for name, layer in plan.layers.items() if layer.modifier.name == modifier)
    parents = {outer for name in layers for outer in ancestors(name.rpartition(".")[0])}
    return (name for name in matched if name in parents)


def _unpackable(plan: Plan, index: ModuleIndex, model: nn.Module) -> str | None:
    """A message about the matrices in quantized blocks that belong to no plain Linear, if they are a notable share.

    Experts that a model stacks in its own way are an example.
    """
    blocks = find_blocks(model)
    ignored = index.select(plan.ignore)
    quantized = {outer for name in plan.layers for outer in ancestors(name)}
    sizes: dict[str, int] = {}
    for name, parameter in model.named_parameters():
        path = name.rpartition(".")[0]
        block = next((outer for outer in ancestors(path) if outer in blocks), None)
        is_matrix = sum(size > 8 for size in parameter.shape) >= 2
        module = index[path].module if path else model
        is_covered = block in quantized and ignored.keys().isdisjoint(ancestors(path))
        if is_covered and is_matrix and not (is_packable(module) or isinstance(module, nn.Embedding)):
            sizes[name] = parameter.nbytes
    share = sum(sizes.values()) / sum(parameter.nbytes for parameter in model.parameters())
    if share < _NOTABLE_SHARE:
        return None
    names = some(sorted(sizes, key=lambda name: -sizes[name]), 3)
    return f"{share:.0%} of the model's bytes stay dense, since they are not in plain Linear layers: {names}."


def dense_tables_note(plan: Plan, model: nn.Module) -> list[str]:
    """A list with a note that suggests packing the embedding and the head, if they are much of the result."""
    parameters = model.named_parameters(remove_duplicate=False)
    kept = {parameter: name for name, parameter in parameters if name.removesuffix(".weight") not in plan.layers}
    large = {f"{name}.weight" for name in (*token_tables(model), find_head(model))}
    total = sum(parameter.nbytes for parameter in kept) + sum(layer.nbytes for layer in plan.weights)
    share = sum(parameter.nbytes for parameter, name in kept.items() if name in large) / max(total, 1)
    if share <= _LARGE_TABLES or not plan.layers:
        return []
    return [
        f"The dense embedding and head are {share:.0%} of the result. --size or --embedding-bits (size=, "
        "embedding_bits=) packs them, though fewer runtimes read that."
    ]
