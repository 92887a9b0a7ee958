"""Names an object by the references that lead to it, as in `meter.by_step[...]`."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from types import CoroutineType, FrameType, FunctionType, GeneratorType, TracebackType
from typing import Any, NamedTuple

import torch

from rmm_ext._kinds import _heap, _tensors

_ITEM, _VALUE = "[]", "[...]"  # of a sequence, which is left out at the end; of a dictionary
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
_MOST_STEPS = 16
_MOST_PATHS_OF_A_VARIABLE = 3
_IN_GRAPH = "through its autograd graph"


@dataclass(frozen=True, eq=False)
class Scope:
    """The variables of a module or a running function."""

    variables: dict[str, Any]
    prefix: str = ""
    note: str = ""


class _Graph(NamedTuple):
    tensor: torch.Tensor


class Path(NamedTuple):
    steps: tuple[str, ...]
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        steps = list(self.steps)
        while steps[-1] == _ITEM:
            steps.pop()
        return "".join(_VALUE if step == _ITEM else step for step in steps)

    def then(self, *steps: str) -> "Path":
        is_complete = _IN_GRAPH in self.notes or len(self.steps) >= _MOST_STEPS
        return self if is_complete else Path(self.steps + steps, self.notes)


def frame_of(value: Any) -> FrameType | None:
    kind = type(value)
    if kind is GeneratorType or kind is CoroutineType:
        return value.gi_frame if kind is GeneratorType else value.cr_frame  # type: ignore[no-any-return]
    return value if kind is FrameType else None


class Paths:
    """Remembers how each object was first reached. Names are made only for those asked about."""

    def __init__(self) -> None:
        self.parents: dict[int, tuple[Any, Any]] = {}  # by id: the object itself, and its parent
        self._paths: dict[int, Path] = {}
        self._steps: dict[int, dict[int, tuple[str, ...]]] = {}

    def unreached(self, values: list[Any]) -> list[Any]:
        return [value for value in values if id(value) not in self.parents]

    def block(self, *values: object) -> bool:
        """No path leads through these. False if none is new."""
        is_new = any(id(value) not in self.parents for value in values)
        self.parents.update({id(value): (value, None) for value in values})
        return is_new

    def graph_of(self, tensor: torch.Tensor) -> object:
        graph = _Graph(tensor)
        self.parents[id(graph)] = graph, tensor
        return graph

    def to(self, child: object, parent: object) -> Path:
        unnamed, value = [], parent
        while type(value) is not Scope and id(value) not in self._paths:
            unnamed.append(value)
            value = self._parent_of(value)
        for value in reversed(unnamed):
            self._paths[id(value)] = self._extend(self._parent_of(value), value)
        return self._extend(parent, child)

    def _parent_of(self, value: object) -> Any:
        return self.parents.get(id(value), (None, None))[1]

    def _extend(self, parent: Any, child: object) -> Path:
        if id(parent) not in self._steps:
            self._steps[id(parent)] = {id(value): steps for steps, value in self._named(parent)}
        steps = self._steps[id(parent)].get(id(child))
        if type(parent) is Scope:
            return Path(steps or ("?",), (parent.note,) * bool(parent.note))
        path = self._paths[id(parent)]
        if type(child) is _Graph:
            return Path(path.steps, tuple(dict.fromkeys([*path.notes, _IN_GRAPH])))
        if steps is not None:
            return path.then(*steps)
        if type(child) is TracebackType and type(parent) is not TracebackType:
            return path.then(".__traceback__")
        if issubclass(type(parent), dict):
            return path.then(_VALUE)
        return path.then(_ITEM) if issubclass(type(parent), list | tuple | set | deque) else path

    def _named(self, value: Any) -> Iterator[tuple[tuple[str, ...], object]]:
        """The children that have names. Plumbing, such as a `__dict__`, has one without steps."""
        owner = self._parent_of(value)
        if type(value) is Scope:
            prefix = f"{value.prefix}." * bool(value.prefix)
            for name, child in reversed(value.variables.items()):
                yield (f"{prefix}{name}",), child
        elif frame := frame_of(value):
            for name, child in _heap.variables(frame).items():
                yield (f".<frame of {frame.f_code.co_name}>", f".{name}"), child
        elif type(owner) is FunctionType and value is owner.__closure__:
            for name, cell in zip(owner.__code__.co_freevars, value or (), strict=True):
                yield (f".<closure of {owner.__name__}>", f".{name}"), cell
        elif issubclass(type(value), dict) and self._is_plumbing(value, owner):
            yield from _attribute_steps(value)
        elif type(value) is not TracebackType:
            yield from _attribute_steps(_heap.attributes(value))
            yield (), _heap.namespace(value)
            if issubclass(type(value), torch.Tensor):
                yield (".grad",), _tensors.gradient_of(value)

    def _is_plumbing(self, value: object, owner: object) -> bool:
        return self._steps.get(id(owner), {}).get(id(value)) == ()


def _attribute_steps(attributes: dict[Any, Any]) -> Iterator[tuple[tuple[str, ...], object]]:
    for name, child in list(dict.items(attributes)):
        if type(name) is not str or name.isdigit():  # as in a Sequential
            yield (_ITEM,), child
        else:
            yield (() if name in (*_MODULE_TABLES, "__closure__") else (f".{name}",)), child


def largest_holders(
    holders: Mapping[Path, set[int]], weights: Mapping[int, int]
) -> list[tuple[Path, int]]:
    """The holders of these blocks. A variable with many paths to them, as a model has, is one."""
    by_variable: dict[tuple[str, tuple[str, ...]], dict[Path, set[int]]] = {}
    for path, addresses in holders.items():
        if held := addresses & weights.keys():
            by_variable.setdefault((path.steps[0], path.notes), {})[path] = held
    sizes: Counter[Path] = Counter()
    for (_, notes), paths in by_variable.items():
        if len(paths) > _MOST_PATHS_OF_A_VARIABLE:
            columns = zip(*(path.steps for path in paths), strict=False)
            shared = tuple(same[0] for same in takewhile(lambda c: len(set(c)) == 1, columns))
            paths = {Path(shared, notes): set().union(*paths.values())}
        for path, held in paths.items():
            sizes[path] += sum(weights[address] for address in held)
    return sizes.most_common()
