"""Follows the job's optimizer steps, its peaks and its failed requests."""

import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from types import FrameType
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.optim.optimizer import register_optimizer_step_post_hook

from rmm_ext._base.sizes import format_bytes
from rmm_ext._compat.patching import wrap
from rmm_ext._compat.pytorch import watching
from rmm_ext._fit.job.reporting import place, reporter
from rmm_ext._fit.job.surveying import Surveyor
from rmm_ext._simulator import inspection

_PATIENCE = 10  # times the planned steps: how long to wait for an optimizer that steps rarely
_MOST_FAILURES = 20
_HEARTBEAT_SECONDS = 1


def set_aside(size: int) -> None:
    """Makes the allowance for memory outside PyTorch at least this large, on every GPU."""
    if (more := size - reporter.report.allowance) > 0:
        reporter.report.allowance = size
        for device in range(torch._C._cuda_getDeviceCount()):
            inspection.take(device, more)


def _is_inner_step(optimizer: Any, caller: FrameType) -> bool:
    """A subclass that calls `super().step()` runs the hooks twice for each of its steps."""
    frames = (frame for frame, _ in traceback.walk_stack(caller) if frame.f_code is caller.f_code)
    return sum(frame.f_locals.get("self") is optimizer for frame in frames) > 1


class _Steps:
    """One optimizer's steps: the most times that it has updated any one parameter.

    DeepSpeed calls `step()` for each group of parameters, so calls would count one step many times.
    """

    def __init__(self) -> None:
        self.count = 0
        self._updates: Counter[int] = Counter()

    def note_call(self, optimizer: Any) -> int:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        with_gradients = [each for each in parameters if each.grad is not None]
        self._updates.update(set(map(id, with_gradients or parameters)))
        self.count = max(self._updates.values(), default=self.count + 1)
        return self.count


class Watch:
    def __init__(self) -> None:
        self._peaks: dict[int, tuple[int, int]] = {}  # reserved and allocated, by device
        self._steps: weakref.WeakKeyDictionary[Any, _Steps] = weakref.WeakKeyDictionary()
        self._names: list[str] = []  # the same in every process, unlike a device's number
        self._failures = 0
        self._resumed_at = 0  # the steps up to the last failure do not count
        self._left_by_step: list[tuple[int, int]] = []  # live bytes and blocks
        self._surveyor = Surveyor()
        wrap(torch.optim.Optimizer, "add_param_group", self._note_optimizer)
        register_optimizer_step_post_hook(self._after_step)
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(self._after_step.__code__, strategy)

    def start(self) -> None:
        for device in range(torch._C._cuda_getDeviceCount()):
            self._names.append(str(torch.cuda.get_device_properties(device).uuid))
        if reporter.plan.surveys and torch.cuda.get_allocator_backend() != "native":
            reporter.uses("own allocator")
        set_aside(reporter.plan.allowance)
        watching.around_resetting_statistics(self._measure_and_reset)
        torch._C._cuda_attach_out_of_memory_observer(self._note_failure)  # type: ignore[attr-defined]
        if reporter.plan.surveys:
            torch.cuda.memory._record_memory_history("state", stacks="python")
        reporter.begin(self._measure)
        threading.Thread(target=self._beat, name="rmm-ext fit", daemon=True).start()

    def after_op(self, result: torch.Tensor) -> None:
        if reporter.plan.surveys:
            self._surveyor.consider(result.get_device())

    def _beat(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            reporter.write()

    def _measure(self, is_last: bool = False) -> None:
        for device in inspection.contexts():
            stats = torch._C._cuda_memoryStats(device)
            reserved, allocated = self._peaks.get(device, (0, 0))
            self._peaks[device] = (
                max(reserved, stats["reserved_bytes"]["all"]["peak"]),
                max(allocated, stats["allocated_bytes"]["all"]["peak"]),
            )
        if not self._peaks:
            return
        report, device = reporter.report, max(self._peaks, key=self._peaks.__getitem__)
        report.peak_reserved, report.peak_allocated = self._peaks[device]
        report.has_optimizer = report.has_optimizer or bool(self._steps)
        if is_last and reporter.plan.surveys:
            self._surveyor.consider(device, is_last=True)
        report.contents = self._surveyor.contents(device)
        report.gpu = self._names[device]

    def _measure_and_reset(self, reset: Callable[[int], None], device: int) -> None:
        self._measure()
        reset(device)

    def _note_failure(self, device: int, size: int, *_: int) -> None:
        report = reporter.report
        report.out_of_memory = f"A request for {format_bytes(size)} failed at {place()}"
        report.recovered = False
        self._resumed_at = report.steps + 1
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            reporter.stop("stopped", f"it ran out of memory {_MOST_FAILURES} times")
        reporter.write()

    def _note_optimizer(self, add: Callable[..., None], optimizer: Any, param_group: Any) -> None:
        add(optimizer, param_group)
        self._steps.setdefault(optimizer, _Steps())

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break()  # so that this runs, in place of being traced
        if not reporter.measure or not inspection.contexts():
            return
        if _is_inner_step(optimizer, sys._getframe(1)):
            return
        count = self._steps.setdefault(optimizer, _Steps()).note_call(optimizer)
        report, wanted = reporter.report, reporter.plan.steps
        if count > report.steps:
            report.steps = count
            report.recovered = count > self._resumed_at
            self._note_growth()
            self._surveyor.end_step()
            reporter.write()
        done = report.steps - self._resumed_at
        is_waiting = any(steps.count < wanted for steps in self._steps.values())
        if done >= (_PATIENCE * wanted if is_waiting else wanted):
            if is_waiting:
                reporter.uses("idle optimizer")
            reporter.stop("stepped")

    def _note_growth(self) -> None:
        stats = [torch._C._cuda_memoryStats(device) for device in inspection.contexts()]
        size = sum(each["requested_bytes"]["all"]["current"] for each in stats)
        blocks = sum(each["allocation"]["all"]["current"] for each in stats)
        self._left_by_step = [*self._left_by_step[-2:], (size, blocks)]
        # Batches of changing length leave more bytes by chance, but never more blocks.
        rises = [(b[0] - a[0]) * (b[1] > a[1]) for a, b in pairwise(self._left_by_step)]
        reporter.report.growth = max(0, min(rises)) if len(rises) == 2 else 0
