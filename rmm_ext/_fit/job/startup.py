"""Waits for each library that needs adapting. Until then it imports none of them."""

import os
import sys
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from rmm_ext._fit.job import launching
from rmm_ext._fit.job.reporting import reporter


def start() -> None:
    launching.enter_worker(reporter.plan)
    reporter.watch_exits()
    register_post_import_hook(launching.keep_on_one_node, "torch.distributed.launcher.api")
    register_post_import_hook(adapt_torch, "torch")
    if os.environ.get("USE_HUB_KERNELS") == "0":
        register_post_import_hook(lambda _: reporter.uses("hub kernels"), "kernels")


def adapt_torch(torch: ModuleType) -> None:
    if torch.version.cuda is None:
        print(f"rmm-ext fit: {sys.executable} has a torch without CUDA.", file=sys.stderr)
        return
    from rmm_ext._fit.job import groups, measuring
    from rmm_ext._fit.job.values import host_weights

    host_weights.install()
    groups.install()
    watch = measuring.Watch()
    torch.cuda._lazy_call(lambda: _use_gpus(watch))


def _use_gpus(watch: Any) -> None:
    from rmm_ext._fit.job.values.running import Runner
    from rmm_ext._simulator.computing.preparing import avoid_nccl
    from rmm_ext._simulator.intercepting import Interceptor

    avoid_nccl()
    watch.start()
    Interceptor(Runner(watch.after_op).run, prefix="aten::").start()
