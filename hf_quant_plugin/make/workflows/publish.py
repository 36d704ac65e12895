"""The function `quantize_and_push`."""

import inspect
import sys
from typing import Unpack

from torch import nn

from hf_quant_plugin.checkpoint.provenance import source_folders
from hf_quant_plugin.checkpoint.source import PathArgument
from hf_quant_plugin.errors import HfQuantError, UnsupportedError
from hf_quant_plugin.loading.history import has_own_code, provenance_of
from hf_quant_plugin.loading.state import LazyState
from hf_quant_plugin.make.data.rows import find_tokenizer
from hf_quant_plugin.make.oneshot.in_memory import planned, quantize_model
from hf_quant_plugin.make.options.declaration import refuse_unknown, shows_options
from hf_quant_plugin.make.options.pushing import PipelineOptions
from hf_quant_plugin.make.recipes.choices import options_for
from hf_quant_plugin.make.recipes.load_recipe import RecipeLike, load_recipe
from hf_quant_plugin.make.workflows.hub.failures import naming_retry
from hf_quant_plugin.make.workflows.hub.source_repositories import Origins
from hf_quant_plugin.make.workflows.model_push import finish_and_push, save_and_verify, save_to_cache
from hf_quant_plugin.make.workflows.pipeline import Pipeline
from hf_quant_plugin.make.workflows.push import Published, measuring_flags, retry_command
from hf_quant_plugin.make.workflows.request import Request
from hf_quant_plugin.make.workflows.result import PipelineResult
from hf_quant_plugin.utils.sizes import shard_size_in_bytes
from hf_quant_plugin.write.runtimes.table import file_format_of
from hf_quant_plugin.write.saving.save_pretrained import merged_adapters, provenance_to_save
from hf_quant_plugin.write.saving.staging import Staging, check_output, discard


@shows_options(PipelineOptions)
def quantize_and_push(
    model: PathArgument | nn.Module,
    repo_id: str,
    recipe: RecipeLike | None = None,
    *,
    backend: str = "auto",
    **options: Unpack[PipelineOptions],
) -> Published | None:
    """Quantize a model, check the result, and push it to the Hub with a card, in one commit.

    The result has the commit and the report. Under torchrun, ranks other than the first return None. With
    `runtime="llama.cpp"`, or an `output` that ends in .gguf, a GGUF file is pushed. Several are pushed for
    `size="3GB,4GB"` or `recipe="Q3_K_M,Q6_K"`; the report is then the last one's, and its `gguf_files` lists all.

    Args:
        model: A Hub id or a folder, which is read block by block, or a model in memory. An adapter is merged into its
            base.
        repo_id: The repository to push to, as owner/name.
        recipe: A preset or a recipe, as for `quantize`.
        backend: The kernels that a model in memory runs on once it is quantized.
    """
    refuse_unknown(options, inspect.signature(quantize_and_push).parameters)
    request = Request(recipe, repo_id or "", options)
    if isinstance(model, nn.Module):
        return _quantize_in_memory_and_push(model, request, backend)
    if backend != "auto":
        raise HfQuantError("`backend` is for a model in memory, and this one is read from its files; leave it out.")

    def show_report(result: PipelineResult) -> None:
        if request.options.progress:
            print(result.report, file=sys.stderr)

    results = Pipeline(model, request).run(show_report)
    return results[-1].published if results else None


def _quantize_in_memory_and_push(model: nn.Module, request: Request, backend: str) -> Published:
    """Check all that can be checked, and only then quantize the model in place, save it and push it."""
    options, checks, destination, output = request.options, request.checks, request.destination, request.files.output
    assert destination is not None
    for name in ("base_model", "model_revision"):
        if getattr(request.files, name) is not None:
            raise HfQuantError(f"`{name}` says how files are read, and this model is in memory; leave it out.")
    if len(request.variants) > 1:
        raise UnsupportedError("A model in memory is quantized in place, and so only once. Pass its folder or Hub id.")
    if (file_format := file_format_of(output)) is not None:
        raise UnsupportedError(
            f"For a model in memory, `output` is a folder. runtime={file_format.runtime!r} pushes it as "
            f"{file_format.title}."
        )
    recipe = load_recipe(request.recipe)
    destination.use_format_of(options_for(recipe, options).runtime)
    max_shard_bytes = shard_size_in_bytes(request.files.max_shard_size)
    with planned(model, recipe, options):
        origin = provenance_of(LazyState.of(model), dense=True, **request.access)
    inputs = [*request.local_inputs(), *source_folders(origin.source)]
    if output is not None:
        check_output(output, inputs, request.overwrite)
    checks.prepare(model, find_tokenizer(options.tokenizer, origin.source), origin.source, origin.base)
    destination.open(Origins.of(origin, merged_adapters(model)))

    quantize_model(model, recipe, options, origin, backend=backend)
    state = LazyState.of(model)
    provenance = provenance_to_save(state, needs_report=True, **request.access)
    if output is None:
        folder = save_to_cache(state, provenance, destination, max_shard_bytes)
    else:
        folder = save_and_verify(state, provenance, Staging(output, inputs, request.overwrite), max_shard_bytes)
    flags = measuring_flags(has_own_code(model), checks)
    with naming_retry(lambda: retry_command(folder, destination, checks, flags)):
        published = finish_and_push(folder, model, provenance, destination, checks)
    if output is None:
        discard(folder)
    return published
