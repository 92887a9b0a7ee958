"""`--stats`, `--record` and `--metrics`, inside the program. Without them, this does nothing."""

import atexit
import contextlib
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from rmm_ext._cli import settings
from rmm_ext._cli.watching import steps
from rmm_ext._compat.pytorch import watching
from rmm_ext._trace.format import Gpu, Process

if TYPE_CHECKING:
    from rmm_ext._base.stats_record import Stats
    from rmm_ext._cli.watching.metrics import Metrics
    from rmm_ext._cli.watching.pools import Pools
    from rmm_ext._cli.watching.torch_allocator import TorchAllocator

    Source = Pools | TorchAllocator


class Watcher:
    def __init__(self) -> None:
        self._prints_stats = settings.switch("stats")
        self._folder = settings.text("record")
        self._metrics_path = settings.text("metrics")
        self._is_on = bool(self._prints_stats or self._folder or self._metrics_path)
        self._metrics: Metrics | None = None
        self._source: Source | None = None
        self._selected: int | None = None
        self._has_used_driver = False
        self._start = time.monotonic()
        self._finished_in: int | None = None
        if self._folder:  # `env` made it, but perhaps on another machine
            with contextlib.suppress(OSError):  # the recorder reports it
                os.makedirs(self._folder, exist_ok=True)
            steps.after_each(self._mark_step)
        if self._is_on:
            watching.after_selecting_device(self._note_selection)
            # A process group may start after CUDA and end before the program, as Lightning's does.
            watching.after_changing_default_group(self._describe)
            os.register_at_fork(after_in_child=self._restart_in_child)
            _at_exit(self._finish)

    def watch_pools(self) -> None:
        if self._is_on:
            from rmm_ext._cli.watching.pools import Pools

            self._source = Pools(self._folder, settings.keep_bytes())
            self._describe()

    def watch_torch(self, torch: ModuleType) -> None:
        def start() -> None:
            from rmm_ext._cli.watching.torch_allocator import TorchAllocator

            self._source = TorchAllocator(self._folder, settings.keep_bytes(), self._start)
            self.observe()

        if self._is_on:
            torch.cuda._lazy_call(start)

    def observe(self) -> None:
        """Call when the process starts to use a GPU. Only then can its GPUs be identified."""
        self._has_used_driver = True
        self._describe()

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        stopped = time.monotonic()
        yield
        self._start += time.monotonic() - stopped

    def _note_selection(self, device: int) -> None:
        """The current device alone would not show whether the program chose device 0."""
        if device >= 0:
            self._selected = int(device)

    def _mark_step(self) -> None:
        if self._source and self._source.can_watch():
            self._source.mark_step()

    def _restart_in_child(self) -> None:
        self._start, self._has_used_driver = time.monotonic(), False
        self._metrics = None
        self._describe()

    def _describe(self) -> None:
        if self._source and self._source.can_watch():
            process = self._identify(self._source, may_use_driver=self._has_used_driver)
            self._publish(self._source, process)
            if self._metrics and self._has_used_driver:  # no thread in a process that may yet fork
                self._metrics.start()

    def _publish(self, source: "Source", process: Process) -> None:
        source.record(process)
        if self._metrics_path:
            from rmm_ext._cli.watching.metrics import Metrics

            self._metrics = self._metrics or Metrics(self._metrics_path, source.poll)
            self._metrics.process = process

    def _identify(self, source: "Source", *, may_use_driver: bool) -> Process:
        from rmm_ext._cli.watching import identity

        return identity.find(self._selected, source.capacity, may_use_driver=may_use_driver)

    def _finish(self) -> None:
        source = self._source
        if not source or not source.can_watch() or self._finished_in == os.getpid():
            return
        self._finished_in = os.getpid()
        from rmm_ext._cli.watching import exit_stats

        milliseconds = round((time.monotonic() - self._start) * 1000)
        stats = source.stats()
        process = self._identify(source, may_use_driver=bool(stats))
        self._publish(source, _with_totals(process, stats, milliseconds))
        if self._metrics:
            self._metrics.finish()
        source.finish()
        if self._prints_stats:
            exit_stats.write(process, stats)


def _with_totals(process: Process, stats: "dict[int, Stats]", milliseconds: int) -> Process:
    gpus = {
        device: replace(
            process.gpus.get(device, Gpu()),
            allocator=totals.resource,
            driver_calls=totals.driver_calls,
        )
        for device, totals in stats.items()
    }
    return replace(process, gpus=process.gpus | gpus, wall_ms=milliseconds)


def _at_exit(action: Callable[[], None]) -> None:
    """`action` may be called twice."""

    def in_forked_workers(util: Any) -> None:
        # They leave through os._exit, after running only multiprocessing's own finalizers.
        def register(_: object = None) -> None:
            util.Finalize(None, action, exitpriority=-1000)

        util.register_after_fork(util, register)
        if util.process.parent_process():  # this process is itself such a worker
            register()

    atexit.register(action)
    register_post_import_hook(in_forked_workers, "multiprocessing.util")
