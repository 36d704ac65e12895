"""Binding a model once for all the tokens of a `generate` call.

The loop that picks the tokens stays that of transformers. It gets a `BoundModel` in place of the model.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin

from hf_quant_plugin.kernels.c_decoder import DecoderEnds
from hf_quant_plugin.nn import binding, snapshot
from hf_quant_plugin.nn.block import bind_block, is_fusing
from hf_quant_plugin.nn.block_parts import refuse_foreign_helpers
from hf_quant_plugin.nn.block_run import are_known
from hf_quant_plugin.nn.cache_argument import cache_keyword, given_cache
from hf_quant_plugin.nn.cache_buffer import is_own_hook
from hf_quant_plugin.nn.decoder import STACK_ARGUMENTS, Decoder, Run, bind_decoder, is_stack, takes_arguments
from hf_quant_plugin.nn.hooks import has_hooks, hook_tables
from hf_quant_plugin.nn.known_code import is_known_code
from hf_quant_plugin.nn.parts import NotFusable, Parts, read_projection, shallow_copy, warm_up
from hf_quant_plugin.nn.sampling import faster_criteria, faster_processors
from hf_quant_plugin.nn.snapshot import Snapshot
from hf_quant_plugin.nn.stack_parts import Recorder

#: The most tokens that are planned at once.
_RUN_STEPS = 64
#: The methods by which the loop makes each token's inputs. A run stands in for the ones of `GenerationMixin`.
_INPUT_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


class _Output(dict[str, Tensor]):
    """What the loop reads of a model's output. The output classes of transformers take longer to make."""

    __slots__ = ("logits",)
    logits: Tensor


def _logit_steps(config: Any) -> tuple[float | None, float | None]:
    """The number by which Granite divides the output of its head, and the one at which Gemma caps it."""
    return getattr(config, "logits_scaling", None), getattr(config, "final_logit_softcapping", None)


def _finish_logits(logits: Tensor, divisor: float | None, cap: float | None) -> Tensor:
    if divisor is not None:
        logits = logits / divisor
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _read_ends(model: Any, stack: nn.Module, decoder: Decoder) -> DecoderEnds:
    """The ends of a decoder with the model's head, or raise NotFusable if the model does more than join the two."""
    name = next((name for name, child in model.named_children() if child is stack), "model")
    with Parts(model) as parts:
        head = parts.take("lm_head")
        is_child = parts.take(name) is stack
    refuse_foreign_helpers([model])
    warm_up([*head.modules()])
    projection = read_projection(head)
    dense = projection.layer.tensors["weight"] if "weight_scale" not in projection.layer.tensors else None
    dtype = decoder.layout.dtype
    if not is_child or any(tensor is not None and tensor.dtype != dtype for tensor in (dense, projection.bias)):
        raise NotFusable("its head does not follow its blocks")

    hidden, logits = torch.linspace(-300, 300, 64, device="cpu").to(dtype).view(2, 2, 1, 16)
    given: dict[str, Any] = {
        name: torch.ones(2, 1, dtype=torch.int64, device="cpu")
        for name in ("input_ids", "attention_mask", "position_ids")
    }
    given[cache_keyword(model.forward)] = cache = Recorder(None)
    recorders = {name: Recorder(decoder.layout.output(hidden.clone(), cache)), "lm_head": Recorder(logits.clone())}
    try:
        output = type(model).forward(shallow_copy(model, {**recorders}), **given, use_cache=True, return_dict=True)
        ((args, passed),), (((head_input,), _),) = (recorder.calls for recorder in recorders.values())
    except Exception:  # The model's own code wants more from its children.
        raise NotFusable("its head does not follow its blocks") from None
    passed = {"input_ids": args[0], **passed} if args else passed
    is_passed_on = all(passed.get(key) is value for key, value in given.items()) and are_known(passed, STACK_ARGUMENTS)
    if not (
        is_passed_on
        and torch.equal(head_input, hidden)
        and torch.equal(output.logits, _finish_logits(logits, *_logit_steps(model.config)))
    ):
        raise NotFusable("its head does not follow its blocks")
    try:
        return decoder.layout.with_head(projection)
    except ValueError as reason:
        raise NotFusable(str(reason)) from None


class BoundModel:
    """A stand-in for a model in the loop of `generate`, which confirms the model's fused parts only once.

    If the model is nothing but a decoder and a head, a token is one C call. Otherwise it is a call of the model.
    """

    def __init__(self, model: Any, max_length: int | None) -> None:
        self._model, self._max_length = model, max_length
        self._bound: Mapping[nn.Module, Any] | None = None
        self._whole: tuple[Decoder, DecoderEnds, Snapshot] | None = None
        self._run: Run | None = None
        self.config = model.config
        self._logit_steps = _logit_steps(model.config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _bind(self) -> Mapping[nn.Module, Any]:
        """The plan of each block and stack. There are none if a hook could change the model while it runs."""
        model = self._model
        modules = [*model.modules()]
        if (
            binding.is_watched_by_torch()
            or has_hooks(hook_tables(modules))
            or any("forward" in vars(m) for m in modules)
        ):
            return {}
        confirmed: set[Snapshot] = set()
        blocks = {module: bind_block(module, confirmed, with_experts=True) for module in filter(is_fusing, modules)}
        decoders = {stack: bind_decoder(stack, blocks) for stack in filter(is_stack, modules)}
        has_stock_inputs = all(
            getattr(getattr(model, name), "__func__", None) is getattr(GenerationMixin, name)
            and is_known_code(getattr(GenerationMixin, name))
            for name in _INPUT_METHODS
        )
        for stack, decoder in decoders.items():
            if decoder is not None and has_stock_inputs:
                ends, _ = binding.attempt(
                    partial(_read_ends, model, stack, decoder), "The head takes a call of its own"
                )
                if ends is not None:
                    self._whole = decoder, ends, snapshot.of_modules(model.lm_head.modules())
        return {**blocks, **decoders}

    def _begin(self, input_ids: Tensor, arguments: dict[str, Any]) -> Run | None:
        """A run from the last of these ids on, or None if the model has to be called."""
        if self._whole is None or input_ids.dtype != torch.int64 or not input_ids.is_cpu:
            return None
        decoder, ends, _ = self._whole
        if not takes_arguments(self.config, {**arguments, "return_dict": True}):
            return None
        steps = _RUN_STEPS if decoder.has_fixed_angles else 1
        if self._max_length is not None:
            steps = max(1, min(steps, self._max_length - input_ids.shape[1]))
        positions = arguments.get("position_ids")
        last = None if positions is None else positions[..., -1:]
        return decoder.begin(given_cache(arguments), arguments.get("attention_mask"), last, len(input_ids), steps, ends)

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, next_sequence_length: int | None = None, **kwargs: Any
    ) -> Any:
        """The arguments with which the loop calls this object for the next token."""
        if self._bound is None:
            self._bound = self._bind()
        if self._run is None and next_sequence_length == 1:
            self._run = self._begin(input_ids, kwargs)
        if self._run is not None:
            return {"input_ids": input_ids[:, -1]}
        self._whole = None
        return self._model.prepare_inputs_for_generation(input_ids, next_sequence_length=next_sequence_length, **kwargs)

    def __call__(self, **inputs: Any) -> Any:
        if self._run is not None:
            logits: Any = self._run.step(inputs["input_ids"])
            output = _Output()
            output.logits = output["logits"] = _finish_logits(logits, *self._logit_steps)
            return output
        token = binding.BOUND.set(self._bound or {})
        try:
            return self._model(**inputs)
        finally:
            binding.BOUND.reset(token)

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: dict[str, Any], **options: Any) -> Any:
        """The loop's mask and positions after a token. Those of a run are extended at its end."""
        if (run := self._run) is not None:
            if run.done < run.steps:
                return model_kwargs
            options["num_new_tokens"] = run.done
            self.close()
        return self._model._update_model_kwargs_for_generation(outputs, model_kwargs, **options)

    def close(self) -> None:
        """Bring the cache up to date."""
        run, self._run = self._run, None
        if run is not None:
            run.close()


def is_accelerated(model: Any) -> bool:
    """Whether a model is packed, is on the CPU, and may use this package's code beyond its packed layers."""
    return any(map(is_own_hook, getattr(model, "_forward_pre_hooks", {}).values())) and model.device.type == "cpu"


def _have_known_code(callables: Iterable[Any]) -> bool:
    return all(is_known_code(type(each).__call__) for each in callables)


def sample(
    loop: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Run `loop`, which is the `_sample` of transformers, on an accelerated model.

    A program's own processors and criteria may change the model or read its cache, so it is then called as usual.
    """
    if not is_known_code(loop):
        return loop(model, input_ids, logits_processor, stopping_criteria, generation_config, *args, **kwargs)
    is_alone = _have_known_code([logits_processor, stopping_criteria, *logits_processor, *stopping_criteria])
    processors = faster_processors(logits_processor, are_kept=bool(generation_config.output_scores))
    rest = input_ids, processors, faster_criteria(stopping_criteria), generation_config, *args
    if not is_alone or generation_config.compile_config is not None:
        return loop(model, *rest, **kwargs)
    bound = BoundModel(model, getattr(stopping_criteria, "max_length", None))
    try:
        return loop(bound, *rest, **kwargs)
    finally:
        bound.close()
