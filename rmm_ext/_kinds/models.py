"""The live modules: which tensors each owns, and which of them a stack was running."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from rmm_ext._base.sites import Frame
from rmm_ext._kinds import _heap
from rmm_ext._kinds._tensors import tensors_in

# A container, or what a compiler makes, says less than the module around it.
_WRAPPERS = "torch.nn.modules.container", "torch.fx.", "torch._dynamo."
# What these allocate during a pass is for communication or the optimizer, and not an activation.
_NOT_THE_MODEL = (
    "/torch/distributed/fsdp/",
    "/torch/nn/parallel/",
    "/torch/optim/",
    "/deepspeed/runtime/zero/",
)


class Owner(NamedTuple):
    """The class of a module, and that of the module around it. Either may be unknown, and empty."""

    name: str = ""
    parent: str = ""


def is_module_call(frame: Frame) -> bool:
    return frame.function == "_call_impl" and frame.file.endswith("/nn/modules/module.py")


def members(module: torch.nn.Module, table: str) -> list[Any]:
    """Reads `_parameters`, `_buffers` or `_modules` without DeepSpeed's hooks, which allocate."""
    found = _heap.namespace(module).get(table, {})
    # TorchScript's tables are not dictionaries.
    return [*dict.values(found)] if isinstance(found, dict) else [v for _, v in found.items()]


class Models:
    def __init__(self, modules: list[torch.nn.Module]) -> None:
        self._modules = modules
        self._parents = {id(child): m for m in modules for child in members(m, "_modules")}
        sharing: dict[CodeType, list[type]] = {}
        for kind in {id(type(module)): type(module) for module in modules}.values():
            if not _is_wrapper(kind) and (code := _forward_of(kind)):
                sharing.setdefault(code, []).append(kind)
        self._forwards: dict[tuple[str, str], list[tuple[range, str]]] = {}
        for code, kinds in sharing.items():
            # A stack cannot tell apart classes that share a `forward`, so their base stands in.
            common = next(b for b in kinds[0].__mro__ if all(b in k.__mro__ for k in kinds))
            last = max(line or 0 for *_, line in code.co_lines())
            forwards = self._forwards.setdefault((code.co_filename, code.co_name), [])
            forwards.append((range(code.co_firstlineno, last + 1), common.__name__))

    def owned(self, table: str) -> Iterator[tuple[torch.Tensor, Owner]]:
        for module in self._modules:
            if tensors := tensors_in(members(module, table)):
                outer = (m for m in self._ancestors(module) if not _is_wrapper(type(m)))
                parent = next((type(m).__name__ for m in outer), "")
                owner = Owner(type(module).__name__, parent)
                yield from ((tensor, owner) for tensor in tensors)

    def bytes_still_on_host(self) -> int:
        """The parameters on the host, of the models that have others on a GPU."""
        by_model: dict[int, dict[int, torch.Tensor]] = {}
        for module in self._modules:
            *_, root = module, *self._ancestors(module)
            parameters = tensors_in(members(module, "_parameters"))
            by_model.setdefault(id(root), {}).update({id(p): p for p in parameters})
        begun = [model for model in by_model.values() if any(p.is_cuda for p in model.values())]
        return sum(p.nbytes for model in begun for p in model.values() if not p.is_cuda)

    def _ancestors(self, module: torch.nn.Module) -> Iterator[torch.nn.Module]:
        seen = {id(module)}
        while (parent := self._parents.get(id(module))) is not None and id(parent) not in seen:
            seen.add(id(parent))
            yield (module := parent)

    def running(self, frames: tuple[Frame, ...]) -> Owner:
        """The innermost module whose `forward` is in the stack."""
        names = dict.fromkeys(filter(None, map(self._class_at, frames)))
        return Owner(*list(names)[:2])

    def is_computing(self, frames: tuple[Frame, ...]) -> bool | None:
        """Whether the stack is running a model, and None if its frames do not say."""
        for frame in frames:
            if any(path in frame.file for path in _NOT_THE_MODEL):
                return False
            is_compiled = "/_functorch/_aot_autograd/" in frame.file
            if is_compiled or is_module_call(frame) or self._class_at(frame):
                return True
        return None

    def _class_at(self, frame: Frame) -> str:
        for lines, name in self._forwards.get((frame.file, frame.function), ()):
            if frame.line in lines:
                return name
        return ""


def _is_wrapper(kind: type) -> bool:
    return str(kind.__module__).startswith(_WRAPPERS)


def _forward_of(kind: type) -> CodeType | None:
    function = inspect.getattr_static(kind, "forward", None)
    if type(function) is not FunctionType:
        return None
    return inspect.unwrap(function, stop=_wraps_no_function).__code__  # type: ignore[no-any-return]


def _wraps_no_function(function: Any) -> bool:
    return type(function.__wrapped__) is not FunctionType
