"""Mixture-of-experts layers as one Linear per expert and projection, as checkpoints and recipes name them."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from hf_quant_plugin.nn import grouped_experts
from hf_quant_plugin.nn.linear import PackedLinear

#: The attributes that accelerate, torch and SplitExperts bind to one module object, and that a copy must not take.
_BOUND = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "_group", "_shell")
#: What has been made of each Parameter so far, by its id, so that Parameters which were shared stay shared.
_Shared = dict[Any, tuple[Any, Any]]


def is_fused_experts(module: nn.Module) -> bool:
    """Whether `module` keeps its experts in the 3-D Parameters of transformers."""
    down = module._parameters.get("down_proj")
    if down is None or down.dim() != 3:
        return False
    return hasattr(module, "is_concatenated") or type(module).__name__ == "Llama4TextExperts"


def layout_of(fused: nn.Module) -> dict[str, tuple[str, ...]]:
    """A map from the name of each 3-D Parameter of a fused experts module to the projections whose rows it holds."""
    if "gate_up_proj" in fused._parameters:
        return {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    return {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}


class Expert(nn.Module):
    """One expert of a mixture, from `[tokens, hidden]` to `[tokens, hidden]`.

    Its children are `gate_proj` (if it is gated), `up_proj` and `down_proj`. `shell` is the fused module without its
    weights, whose activation, gating and norm the expert uses. The shell is not a child of the expert.
    """

    _shell: Any

    def __init__(self, shell: Any, index: int) -> None:
        super().__init__()
        self._normed = getattr(shell, "has_post_expert_norm", False)
        self.index = index
        self.__dict__["_shell"] = shell

    @property
    def _own_gate(self) -> bool:
        """Whether the gate and the up projection are combined otherwise than as `act_fn(gate) * up`."""
        gate = getattr(self._shell, "_apply_gate", None)
        return gate is not None and getattr(gate, "__name__", "") != "_default_apply_gate"

    def forward(self, x: Tensor) -> Tensor:
        layers: Any = self._modules
        return self.through(layers, x, self.index)

    def through(self, layers: Mapping[str, Callable[[Tensor], Tensor]], x: Tensor, index: int | Tensor) -> Tensor:
        """Compute an expert's output with the given functions as its projections.

        `index` is the expert that all rows belong to, or a tensor with the expert of each row.
        """
        shell = self._shell
        if "gate_proj" not in layers:
            hidden = shell.act_fn(layers["up_proj"](x))
        elif self._own_gate:
            pair = [layers["gate_proj"](x), layers["up_proj"](x)]
            gate_up = torch.cat(pair, -1) if shell.is_concatenated else torch.stack(pair, -1).flatten(-2)
            hidden = shell._apply_gate(gate_up)
        else:
            hidden = shell.act_fn(layers["gate_proj"](x)) * layers["up_proj"](x)
        output = layers["down_proj"](hidden)
        if self._normed:
            indices = index if isinstance(index, Tensor) else torch.full(x.shape[:-1], index, device=x.device)
            return shell._apply_post_expert_norm(output, indices)
        return output

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, PackedLinear):
            value.routed = True
        super().__setattr__(name, value)


class SplitExperts(nn.Module):
    """A replacement for a fused experts module, which keeps its attributes and has one `Expert` child per index."""

    num_experts: int
    fused_class: Any
    layout: dict[str, tuple[str, ...]]
    is_transposed: bool
    is_concatenated: bool
    _group: grouped_experts.ExpertKernels | None = None

    def __init__(self, fused: nn.Module, shared: _Shared | None = None) -> None:
        super().__init__()
        self.__dict__.update(_state_of(fused))
        self.fused_class = type(fused)
        # Only Llama 4's experts lack these two flags.
        self.__dict__.setdefault("is_transposed", True)
        self.__dict__.setdefault("is_concatenated", True)
        self.layout = layout_of(fused)
        self.num_experts = len(fused.get_parameter("down_proj"))
        # Experts refer to the shell and not to this module: a cycle would keep a dropped block's weights alive.
        shell = self.fused_class.__new__(self.fused_class)
        shell.__dict__.update(_state_of(self), _parameters=self._parameters, _buffers=self._buffers)
        experts = [Expert(shell, index) for index in range(self.num_experts)]
        shared = {} if shared is None else shared
        for name, projections in self.layout.items():
            weights = self._views(self._parameters.pop(name), len(projections), shared)
            biases = self._views(self._parameters.pop(f"{name}_bias", None), len(projections), shared)
            for index, expert in enumerate(experts):
                for part, projection in enumerate(projections):
                    linear = linear_from(weights[index][part], biases[index][part] if biases else None)
                    setattr(expert, projection, linear)
        for index, expert in enumerate(experts):
            self.add_module(str(index), expert.train(self.training))
        self.__dict__["_shell"] = shell

    def _update_shell(self, name: str) -> None:
        """Pass a changed attribute or child, such as `act_fn`, on to the shell from which the experts read it."""
        shell = self.__dict__.get("_shell")
        if shell is None or name.isdecimal() or name in (*_BOUND, "_modules", "_parameters", "_buffers"):
            return
        for own, shells in ((vars(self), vars(shell)), (self._modules, shell._modules)):
            if name in own:
                shells[name] = own[name]
            else:
                shells.pop(name, None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._update_shell(name)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._update_shell(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        """Add a child, and pass it on to the experts' shell unless it is an expert."""
        super().add_module(name, module)
        self._update_shell(name)

    def __len__(self) -> int:
        return self.num_experts

    def __getitem__(self, index: int) -> Any:
        return self._modules[str(range(self.num_experts)[index])]

    def _parts(self, tensor: Tensor, count: int) -> list[Tensor]:
        """Split one expert's slice of a fused weight or bias into `count` views, one per projection, outputs first."""
        if tensor.dim() == 2 and self.is_transposed:
            tensor = tensor.T
        return list(tensor.chunk(count)) if self.is_concatenated else [tensor[part::count] for part in range(count)]

    def _views(self, fused: nn.Parameter | None, count: int, shared: _Shared) -> list[list[nn.Parameter]]:
        """Parameters that are views of a fused weight or bias, for each expert and each of its `count` projections."""
        if fused is None:
            return []
        if id(fused) not in shared:
            views = [[nn.Parameter(v, fused.requires_grad) for v in self._parts(one, count)] for one in fused.data]
            # Holding `fused` keeps its id from being reused.
            shared[id(fused)] = (fused, views)
        return shared[id(fused)][1]

    def fuse(self, shared: _Shared) -> nn.Module:
        """A fused experts module of the class that this one replaced, with the experts' present weights."""
        fused = self.fused_class.__new__(self.fused_class)
        fused.__dict__.update(_state_of(self, without=("fused_class", "layout")))
        for index in range(self.num_experts):
            del fused._modules[str(index)]
        for name, projections in self.layout.items():
            for kind, fused_name in (("weight", name), ("bias", f"{name}_bias")):
                parts = [[getattr(getattr(self[i], p), kind) for p in projections] for i in range(self.num_experts)]
                if parts[0][0] is not None:
                    if id(parts[0][0]) not in shared:
                        shared[id(parts[0][0])] = (parts, nn.Parameter(self._join(parts), parts[0][0].requires_grad))
                    fused._parameters[fused_name] = shared[id(parts[0][0])][1]
        return fused

    def _join(self, parts: list[list[Tensor]]) -> Tensor:
        """The fused tensor that holds the weights or biases `parts[expert][projection]`."""
        first = parts[0][0].data
        count = len(parts[0])
        shape = [count * len(first), *first.shape[1:]]
        shape = [len(parts), *(shape[::-1] if self.is_transposed else shape)]
        pairs = [(index, part, tensor) for index, row in enumerate(parts) for part, tensor in enumerate(row)]
        size = (first.storage_offset() + len(pairs) * first.numel()) * first.element_size()
        if not first.is_meta and first.untyped_storage().nbytes() >= size:
            # Children that are still views of one tensor need no copy.
            whole = first.new_empty(0).set_(first.untyped_storage(), first.storage_offset(), shape)  # type: ignore[call-overload]
            if all(self._parts(whole[index], count)[part].is_set_to(tensor) for index, part, tensor in pairs):
                return whole
        whole = first.new_empty(shape)
        for index, part, tensor in pairs:
            self._parts(whole[index], count)[part].copy_(tensor.data)
        return whole

    def _run(self, index: int, x: Tensor) -> Tensor:
        return self._modules[str(index)](x)  # type: ignore[misc]

    def _runs_idle_experts(self) -> bool:
        """Whether experts without tokens must run too, because DistributedDataParallel waits for every gradient."""
        is_training = self.training and torch.is_grad_enabled()
        return is_training and torch.distributed.is_available() and torch.distributed.is_initialized()

    def _experts(self) -> list[Any]:
        return [self._modules[str(index)] for index in range(self.num_experts)]

    def _current_group(self) -> grouped_experts.ExpertKernels | None:
        """The kernels that run all experts at once, made anew after a change, or None if the experts differ."""
        if self._group is None or not self._group.is_current():
            layers = grouped_experts.packed_layers(experts := self._experts(), Expert)
            self._group = grouped_experts.ExpertKernels(self._modules, experts, layers) if layers else None
        return self._group

    @torch.compiler.assume_constant_result
    def _prepare_for_graph(self) -> bool:
        """Make the grouped kernels while a graph is being traced, and return True.

        They cannot be made when the graph runs: memory that outlives a call must not come from a CUDA graph's pool.
        """
        self._current_group()
        return True

    def warm_up(self, dtype: torch.dtype | None = None) -> None:
        """Make the kernels that run all experts at once ahead of the first call, and check them for `dtype`."""
        if (group := self._current_group()) is not None and dtype is not None:
            for kernel in group.kernels.values():
                kernel.check(dtype)

    def _grouped_projections(self, x: Tensor) -> Mapping[str, grouped_experts.Projection] | None:
        """A function for each projection that runs all experts, or None if the experts have to be called one by one."""
        if torch.is_grad_enabled() and (x.requires_grad or any(p.requires_grad for p in self.parameters())):
            return None
        if is_compiling():
            projections = grouped_experts.projections(self._experts(), Expert)
            return projections if projections and self._prepare_for_graph() else None
        # On a CPU, reading the choice of experts costs nothing.
        group = self._current_group() if grouped_experts.has_kernels(x) else None
        return None if group is None else group.projections()

    def _run_grouped(self, projections: Mapping[str, grouped_experts.Projection], x: Tensor, chosen: Tensor) -> Tensor:
        """Run the tokens `[T, hidden]` through their chosen experts `[T, C]`, and return `[T * C, hidden]`.

        An index that names no expert gives zeros.
        """
        pairs = chosen.reshape(-1, 1)
        layers = {name: partial(f, chosen=pairs if name == "down_proj" else chosen) for name, f in projections.items()}
        outputs = self[0].through(layers, x, pairs[:, 0].clamp(max=self.num_experts - 1))
        return torch.where(pairs < self.num_experts, outputs, 0) if self[0]._normed else outputs

    def __getstate__(self) -> dict[str, Any]:
        # The grouped kernels hold addresses, which mean nothing in a copy.
        return {**super().__getstate__(), "_group": None}

    def _replicate_for_data_parallel(self) -> Self:
        replica = super()._replicate_for_data_parallel()
        replica._group = None  # The grouped kernels are those of the first device.
        return replica

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._group = None  # The kernels would keep the old tensors alive.
        return super()._apply(fn, recurse)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """The weighted sum of each token's chosen experts, as `[tokens, hidden]`.

        `top_k_index` and `top_k_weights` are `[tokens, top_k]`. Llama 4 passes neither.
        """
        projections = self._grouped_projections(hidden_states)
        if top_k_index is None or top_k_weights is None:
            return self._forward_prescaled(hidden_states, projections)
        if projections is not None:
            outputs = self._run_grouped(projections, hidden_states, top_k_index).unflatten(0, top_k_index.shape)
            return (outputs * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
        if is_compiling():
            return self._forward_masked(hidden_states, top_k_index, top_k_weights)
        chosen = top_k_index.reshape(-1)
        runs_all = self._runs_idle_experts()
        if len(hidden_states) == 1 and not runs_all and max(ids := chosen.tolist()) < self.num_experts:
            # Decoding needs no sorting, gathering or scattering.
            outputs = torch.cat([self._run(index, hidden_states) for index in ids])
            return (outputs * top_k_weights.reshape(-1, 1)).sum(0, keepdim=True).to(hidden_states.dtype)
        # An index past the last expert means "none".
        counts = torch.bincount(chosen, minlength=self.num_experts).tolist()[: self.num_experts]
        order = chosen.argsort(stable=True)[: sum(counts)]
        tokens = order // top_k_index.shape[-1]
        weights = top_k_weights.reshape(-1, 1)[order]
        total = torch.zeros_like(hidden_states, dtype=torch.promote_types(hidden_states.dtype, torch.float32))
        for index, (rows, weight) in enumerate(zip(tokens.split(counts), weights.split(counts), strict=True)):
            if counts[index] or runs_all:
                total.index_add_(0, rows, (self._run(index, hidden_states[rows]) * weight).to(total.dtype))
        return total.to(hidden_states.dtype)

    def _forward_masked(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The `forward` for a compiled graph, in which every expert gets every token, zeroed unless it was chosen.

        Fixed shapes compile without a graph break. Packed layers skip the zeroed rows.
        """
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in range(self.num_experts):
            chosen = top_k_index == index
            output = self._run(index, torch.where(chosen.any(-1, keepdim=True), hidden_states, 0))
            total = total + output * (top_k_weights * chosen).sum(-1, keepdim=True)
        return total.to(hidden_states.dtype)

    def _forward_prescaled(
        self, hidden_states: Tensor, projections: Mapping[str, grouped_experts.Projection] | None
    ) -> Tensor:
        """The `forward` for Llama 4, which passes each expert a copy of all tokens times their routing weights.

        Most of those weights are zero.
        """
        copies = hidden_states.reshape(self.num_experts, -1, hidden_states.shape[-1])
        if projections is not None:
            indices = torch.arange(self.num_experts, device=copies.device)[:, None]
            chosen = torch.where(copies.ne(0).any(-1), indices, self.num_experts)
            return self._run_grouped(projections, copies.flatten(0, 1), chosen.reshape(-1, 1))
        if is_compiling():
            return torch.cat([self._run(index, copies[index]) for index in range(self.num_experts)])
        output = torch.zeros_like(copies)
        routed = copies.ne(0).any(-1)
        busy = routed.any(-1).nonzero().flatten().tolist()
        for index in range(self.num_experts) if self._runs_idle_experts() else busy:
            output[index, routed[index]] = self._run(index, copies[index, routed[index]])
        return output.flatten(0, 1)


def _state_of(module: nn.Module, without: Collection[str] = ()) -> dict[str, Any]:
    """A copy of a module's attributes for another module object, less those named in `without`."""
    kept = {key: value for key, value in module.__dict__.items() if key not in _BOUND and key not in without}
    return {key: value.copy() if isinstance(value, dict | set) else value for key, value in kept.items()}


def linear_from(weight: nn.Parameter, bias: nn.Parameter | None) -> nn.Linear:
    """A Linear around existing Parameters, without the cost of initialising its own."""
    linear = nn.Linear.__new__(nn.Linear)
    nn.Module.__init__(linear)
    linear.out_features, linear.in_features = weight.shape
    linear._parameters.update(weight=weight, bias=bias)
    return linear


def split_experts(model: nn.Module, only: Collection[str] | None = None) -> None:
    """Replace every fused experts module of a model, or those named in `only`, by a SplitExperts.

    The experts' weights are views of the fused ones, and weights that were shared stay shared.
    """
    shared: _Shared = {}
    for name, module in list(model.named_modules()):
        if is_fused_experts(module) and (only is None or name in only):
            model.set_submodule(name, SplitExperts(module, shared))


def fuse_experts(model: nn.Module) -> None:
    """Undo `split_experts` for each mixture whose projections are all dense Linears."""
    shared: _Shared = {}
    for name in [name for name, module in model.named_modules() if isinstance(module, SplitExperts)]:
        experts: Any = model.get_submodule(name)
        children = [child for index in range(len(experts)) for child in experts[index].children()]
        if all(isinstance(child, nn.Linear) and not isinstance(child, PackedLinear) for child in children):
            model.set_submodule(name, experts.fuse(shared))
