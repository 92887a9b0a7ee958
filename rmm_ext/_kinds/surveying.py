"""Gives each live block a kind. The first claim on a block wins, so shared memory counts once."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rmm_ext._base.explanation import KINDS
from rmm_ext._base.sites import Block
from rmm_ext._kinds import _heap
from rmm_ext._kinds._tensors import Scan, backward_is_running, parts_of, tensors_in, unobserved
from rmm_ext._kinds.blocks import estimates
from rmm_ext._kinds.models import Models, Owner

# Where DeepSpeed and Megatron keep what torch keeps in `.data`, `.grad` and `Optimizer.state`.
_ON_PARAMETERS = {"ds_tensor": "parameters", "main_grad": "gradients", "grad_accum": "gradients"}
_ON_DEEPSPEED_OPTIMIZERS = {
    "single_partition_of_fp32_groups": "optimizer",
    "fp32_partitioned_groups_flat": "optimizer",
    "fp32_groups_flat_partition": "optimizer",
    "fp32_groups_flat": "optimizer",
    "fp32_groups": "optimizer",
    "averaged_gradients": "gradients",
    "all_grad_tensors": "gradients",
    "grads_in_partition": "gradients",
    "grad_partitions_flat_buffer": "gradients",
    "grad_partitions_flat_buffers": "gradients",
    "fp32_groups_gradients_flat": "gradients",
}
# How many tensors of a parameter's size torch's optimizers keep, before any option.
_STATE_TENSORS = {"Adam": 2, "AdamW": 2, "Adamax": 2, "NAdam": 2, "RAdam": 2, "Adadelta": 2}
_STATE_TENSORS |= {"RMSprop": 1, "Adagrad": 1, "SGD": 0}
_ADD_A_STATE_TENSOR = ("amsgrad", "momentum", "centered")
_WORKSPACE_BYTES = (1 << 20, 8_519_680, 32 << 20)  # cuBLAS's, by default


@dataclass(frozen=True)
class Survey:
    kinds: Mapping[str, int]
    modules: Mapping[str, int]
    parents: Mapping[str, str]
    """For each class in `modules`, the class around most of its bytes, or an empty name."""
    needed: Mapping[str, int]
    """The gradients and the optimizer state once a whole step has run, as far as can be told."""
    has_graph: bool


def survey(live_bytes: int, blocks: Iterable[Block]) -> Survey:
    """Splits `live_bytes` by kind and module. `blocks` are PyTorch's live blocks on that GPU."""
    return unobserved(_survey, live_bytes, blocks)


class _Absent:
    """Stands for the class of a library that is not loaded."""


class _Claims:
    def __init__(self, blocks: Iterable[Block]) -> None:
        self.unclaimed = {block.address: block for block in blocks}
        self.kinds = dict.fromkeys(KINDS, 0)
        self.owners: Counter[Owner] = Counter()
        self._unowned = {address: block.bytes for address, block in self.unclaimed.items()}

    def claim(self, parts: list[tuple[int, int]], kind: str, owner: Owner | None = None) -> None:
        """The kind gets each part's whole block, and the module only the part itself."""
        for address, size in parts:
            if block := self.unclaimed.pop(address, None):
                self.kinds[kind] += block.bytes
            if owner and (share := min(size, self._unowned.get(address, 0))):
                self._unowned[address] -= share
                self.owners[owner] += share

    def bytes_here(self, tensor: torch.Tensor) -> int:
        return sum(size for address, size in parts_of(tensor) if address in self._unowned)


def _survey(live_bytes: int, blocks: Iterable[Block]) -> Survey:
    base = sys.modules.get("deepspeed.runtime.base_optimizer")
    deepspeed = getattr(base, "DeepSpeedOptimizer", _Absent)
    scan = Scan(torch.nn.Module, torch.optim.Optimizer, deepspeed)
    modules, optimizers, wrappers = scan.instances
    models, claims = Models(modules), _Claims(blocks)
    _claim_state(claims, models, scan)
    _claim_activations(claims, models, scan)

    kinds, rest = claims.kinds, live_bytes
    for kind in KINDS[:-1]:  # another thread may have freed some since the total was read
        kinds[kind] = min(kinds[kind], rest)
        rest -= kinds[kind]
    kinds["other"] = rest
    by_class: Counter[str] = Counter()
    parents: dict[str, str] = {}
    for (name, parent), size in claims.owners.most_common():
        if name and size:
            by_class[name] += size
            parents.setdefault(name, parent)
    expected = _expected_state(claims, optimizers) if not wrappers else Counter()
    return Survey(
        kinds=kinds,
        modules=dict(by_class.most_common()),
        parents=parents,
        needed={kind: max(kinds[kind], expected[kind]) for kind in ("gradients", "optimizer")},
        has_graph=scan.has_graph,
    )


def _claim_state(claims: _Claims, models: Models, scan: Scan) -> None:
    _, optimizers, wrappers = scan.instances
    owners: dict[int, Owner] = {}
    for parameter, owner in models.owned("_parameters"):
        if id(parameter) not in owners:  # a tied weight is its first module's
            owners[id(parameter)] = owner
            claims.claim(parts_of(parameter), "parameters", owner)
    for parameter in scan.parameters:
        if id(parameter) not in owners:
            claims.claim(parts_of(parameter), "parameters")
        _claim_attributes(claims, parameter, _ON_PARAMETERS, owners.get(id(parameter)))
    for leaf, parts in scan.gradients:
        claims.claim(parts, "gradients", owners.get(leaf))
    for wrapper in wrappers:
        _claim_attributes(claims, wrapper, _ON_DEEPSPEED_OPTIMIZERS, None)
    for optimizer in optimizers:
        plain = [tensor for tensor, _ in _trained_by(optimizer) if id(tensor) not in owners]
        claims.claim(parts_of(plain), "parameters")
        state = _heap.namespace(optimizer).get("state")
        for parameter, values in list(dict.items(state)) if isinstance(state, dict) else ():
            claims.claim(parts_of(values), "optimizer", owners.get(id(parameter)))
    for buffer, owner in models.owned("_buffers"):
        claims.claim(parts_of(buffer), "other", owner)


def _claim_attributes(
    claims: _Claims, holder: object, kinds: dict[str, str], owner: Owner | None
) -> None:
    attributes = _heap.namespace(holder)
    for name, kind in kinds.items():
        if name in attributes:
            claims.claim(parts_of(attributes[name]), kind, owner)


def _trained_by(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    for group in _heap.namespace(optimizer).get("param_groups", ()):
        yield from ((parameter, group) for parameter in tensors_in(group.get("params")))


def _claim_activations(claims: _Claims, models: Models, scan: Scan) -> None:
    """Autograd knows most of them exactly, and the stacks tell of the rest."""
    rest = claims.unclaimed
    in_graphs = [rest.pop(address) for address in scan.in_graphs if address in rest]
    claims.kinds["activations"] += sum(block.bytes for block in in_graphs)
    for block, size in estimates(in_graphs):
        claims.owners[models.running(block.frames)] += size

    for block in _workspaces(rest.values(), scan):
        del rest[block.address]
    in_backward = backward_is_running()
    for block, size in estimates(rest.values()):
        is_activation = models.is_computing(block.frames)
        if block.made_in_backward:  # what outlives the pass is a result, such as a gradient
            is_activation = in_backward and is_activation is not False
        if is_activation:
            claims.kinds["activations"] += size
            claims.owners[models.running(block.frames)] += size


def _workspaces(blocks: Iterable[Block], scan: Scan) -> list[Block]:
    """cuBLAS gets these during a pass. They have no tensor, and are known by their sizes."""
    found = [block for block in blocks if block.address not in scan.in_tensors]
    configured = getattr(torch._C, "_cuda_getCublasWorkspaceSize", None)
    sizes = {*_WORKSPACE_BYTES, configured() if configured and found else 0}
    found = [block for block in found if block.bytes in sizes]
    if scan.saw_graphs:
        return found
    # Saved tensors look the same then, so each of the two passes is taken to have one of a size.
    return list({(block.bytes, block.made_in_backward): block for block in found}.values())


def _expected_state(claims: _Claims, optimizers: list[torch.optim.Optimizer]) -> Counter[str]:
    trained: dict[int, tuple[int, int]] = {}
    for optimizer in optimizers:
        names = (k.__name__ for k in type(optimizer).__mro__ if k.__module__.startswith("torch."))
        count = next((_STATE_TENSORS[name] for name in names if name in _STATE_TENSORS), None)
        for parameter, group in _trained_by(optimizer):
            if parameter.requires_grad:
                more = sum(bool(group.get(option)) for option in _ADD_A_STATE_TENSOR)
                copies = 0 if count is None else count + more
                trained[id(parameter)] = claims.bytes_here(parameter), copies
    return Counter(
        gradients=sum(size for size, _ in trained.values()),
        optimizer=sum(size * copies for size, copies in trained.values()),
    )
