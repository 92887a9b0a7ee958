"""Finds the variables that keep blocks alive.

The search follows references as the garbage collector does, so it runs no code of the objects that
it meets. It starts from the user's variables, then tries those of libraries, and last of all looks
at what no variable reaches.
"""

import gc
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import CoroutineType, FrameType, GeneratorType, ModuleType
from typing import Any

import rmm
import torch

from rmm_ext._base.explanation import Table
from rmm_ext._base.sites import Site, package_of
from rmm_ext._kinds import _heap, _tensors
from rmm_ext._kinds.paths import Path, Paths, Scope, frame_of, largest_holders

SECONDS = 10
_HOLDERS_SHOWN = 3
_PATIENCE = 10_000  # objects to look at for second holders, once every block has a first
_BUFFERS = (torch.Tensor, torch.UntypedStorage, rmm.DeviceBuffer)
_NOT_PLAIN = (*_BUFFERS, Scope, FrameType, GeneratorType, CoroutineType)


def with_holders(
    sites: tuple[Site, ...], samples: list[dict[int, int]]
) -> tuple[tuple[Site, ...], Table]:
    """`samples` has, for each site, the weight of each sampled block by its address."""
    holders, is_complete = _tensors.unobserved(_find_holders, set[int]().union(*samples))
    named, rows = [], []
    for site, weights in zip(sites, samples, strict=True):
        largest = largest_holders(holders, weights)
        named.append(replace(site, holders=tuple(dict.fromkeys(path.name for path, _ in largest))))
        source = site.place if site.file or not site.nodes else "the backward pass"
        for path, weight in largest[:_HOLDERS_SHOWN]:
            notes = f" ({', '.join(path.notes)})" * bool(path.notes)
            size = site.bytes * weight // sum(weights.values())
            rows.append((f"{path.name}{notes} keeps memory from {source}", size))
    if not is_complete:
        title = f"What keeps it alive, as far as was found before the search gave up at {SECONDS} s"
        rows = rows or [("nothing was found in time", sum(site.bytes for site in sites))]
    else:
        title = "What keeps it alive"
        rows = rows or [("no Python object", sum(site.bytes for site in sites))] * bool(sites)
    return tuple(named), Table(title, "Variable", tuple(rows))


def _find_holders(addresses: set[int]) -> tuple[dict[Path, set[int]], bool]:
    """The addresses that each variable keeps, and whether the search ended in time."""
    everything = _heap.containers()  # before the search has made any of its own
    search = _Search(addresses, time.monotonic() + SECONDS)
    try:
        for roots in search.scopes():
            search.follow(roots)
        if search.missing:
            search.follow(search.unreached(everything))
    except TimeoutError:
        return search.holders(), not search.missing
    return search.holders(), True


def _addresses_of(value: Any) -> list[int]:
    if issubclass(type(value), torch.Tensor):
        return [address for address, _ in _tensors.parts_of(value)]
    if type(value) is torch.UntypedStorage:
        return [value.data_ptr()] if value.device.type == "cuda" else []
    return [value.ptr] if type(value) is rmm.DeviceBuffer else []


class _Search:
    def __init__(self, addresses: set[int], deadline: float) -> None:
        self._deadline = deadline
        self._paths = Paths()
        self._nodes: dict[int, Any] = {}
        self._found: list[tuple[object, object, list[int]]] = []  # a parent, its child, the blocks
        # A block that only C++ knows, such as a workspace, is not worth a search of the whole heap.
        scan = _tensors.Scan(torch.UntypedStorage, rmm.DeviceBuffer)
        buffers = {a for found in scan.instances for one in found for a in _addresses_of(one)}
        gradients = {address for _, parts in scan.gradients for address, _ in parts}
        self.missing = addresses & (scan.in_tensors | scan.in_graphs | buffers | gradients)

    def scopes(self) -> tuple[list[Scope], list[Scope]]:
        """The user's variables and the libraries'. Of two names for an object, the outer wins."""
        users: list[Scope] = []
        libraries: list[Scope] = []
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType):
                variables = _heap.namespace(module)
                self._paths.block(module, variables)
                file = variables.get("__file__")
                is_users = name == "__main__" or (type(file) is str and not package_of(file))
                prefix = "" if name == "__main__" else name
                (users if is_users else libraries).append(Scope(variables.copy(), prefix))
        users.sort(key=lambda scope: bool(scope.prefix))
        for frame in _running_frames():
            package, note = package_of(frame.f_code.co_filename), f"in {frame.f_code.co_name}()"
            scopes = libraries if package else users
            if self._paths.block(frame.f_globals):  # as exec() makes them
                scopes.append(Scope(frame.f_globals.copy()))
            self._paths.block(frame)
            if variables := _heap.variables(frame):
                scopes.append(Scope(variables, note=note))
        return users, libraries

    def follow(self, scopes: Iterable[Scope]) -> None:
        """Breadth first, so that each object gets its shortest name."""
        waiting: deque[Any] = deque(scopes if self.missing else ())
        computed: deque[torch.Tensor] = deque()
        wanted, patience = set(self.missing), _PATIENCE
        parents = self._paths.parents
        while (waiting or computed) and patience > 0:
            self._check_time()
            taken = _heap.spread(parents, waiting, _NOT_PLAIN, _PATIENCE)
            patience -= 0 if self.missing else max(taken, 1)
            if taken:
                continue
            if waiting:
                parent = waiting.popleft()
                children = _children_of(parent)
                if issubclass(type(parent), torch.Tensor) and _tensors.node_of(parent) is not None:
                    computed.append(parent)
            else:
                # A graph also has the weights and the inputs, so it keeps only what is left.
                wanted, tensor = self.missing, computed.popleft()
                children = _tensors.walk_graphs([_tensors.node_of(tensor)], self._nodes) or []
                parent = self._paths.graph_of(tensor)
            for child in _heap.instances_among(children, _BUFFERS):
                self._check_time()
                if held := [address for address in _addresses_of(child) if address in wanted]:
                    self._found.append((parent, child, held))
                    self.missing.difference_update(held)
            waiting += _heap.reach(parents, children, parent)

    def unreached(self, everything: list[Any]) -> Iterator[Scope]:
        """What holds the tensors that no variable reaches: a reference cycle, or compiled code."""
        rest = self._paths.unreached(everything)
        parents: dict[int, Any] = {}
        for value in rest:
            self._check_time()
            for child in gc.get_referents(value):
                if type(child) is tuple and id(child) not in parents:
                    rest.append(child)
                parents.setdefault(id(child), value)
        climbed: set[int] = set()
        for value in _heap.instances_among(rest, _BUFFERS):
            trail = []
            while value is not None and id(value) not in climbed:
                climbed.add(id(value))
                trail.append(value)
                value = parents.get(id(value))
            cycle = next((trail[at:] for at, step in enumerate(trail) if step is value), None)
            if cycle:
                root = min(cycle, key=lambda step: type(step).__module__ == "builtins")
                yield Scope({f"<{type(root).__name__} in a reference cycle>": root})
            elif value is None and len(trail) > 1:
                yield Scope({f"<{type(trail[-1]).__name__} kept by compiled code>": trail[-1]})

    def holders(self) -> dict[Path, set[int]]:
        holders: dict[Path, set[int]] = {}
        for parent, child, addresses in self._found:
            holders.setdefault(self._paths.to(child, parent), set()).update(addresses)
        return holders

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError


def _running_frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            # Our own frames refer to the search, and that cycle would keep all that it has seen.
            if package_of(frame.f_code.co_filename) != "rmm_ext":
                frames.append(frame)
            frame = frame.f_back
    return frames[::-1]


def _children_of(value: Any) -> list[Any]:
    if type(value) is Scope:
        return list(value.variables.values())
    if frame := frame_of(value):
        return [*_heap.variables(frame).values(), frame.f_back]
    if issubclass(type(value), torch.Tensor):
        return [_tensors.gradient_of(value), *gc.get_referents(value)]
    return gc.get_referents(value)
