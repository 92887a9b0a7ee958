"""Lets torchrun start the job as it would, on one machine, and ends the ranks that are not run."""

import os
from typing import Any

from rmm_ext._compat.patching import wrap
from rmm_ext._fit.messages import Plan

_NODES = "_RMM_EXT_FIT_NODES"
_WORKER = "_RMM_EXT_FIT_WORKER"


def keep_on_one_node(launcher: Any) -> None:
    """This node stands for the first of however many the job asks for."""

    def launch(original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        os.environ[_NODES] = str(config.max_nodes)
        os.environ.pop(_WORKER, None)
        config.min_nodes = config.max_nodes = 1
        config.max_restarts = 0
        config.rdzv_backend, config.rdzv_endpoint = "c10d", "localhost:0"
        config.rdzv_configs, config.local_addr = {}, "localhost"
        return original(config, *args, **kwargs)

    wrap(launcher, "launch_agent", launch)


def enter_worker(plan: Plan) -> None:
    """Does nothing unless this process is one of torchrun's workers, before its script starts."""
    if _NODES not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ or _WORKER in os.environ:
        return
    if not plan.runs(int(os.environ["RANK"])):
        os._exit(0)
    os.environ[_WORKER] = "1"
    local, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ[_NODES])
    os.environ["WORLD_SIZE"] = os.environ["ROLE_WORLD_SIZE"] = str(local * nodes)
    os.environ["GROUP_WORLD_SIZE"] = str(nodes)
    if len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) < local:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(local)))
        os.environ["SIMCUDA_DEVICES"] = str(max(local, int(os.environ["SIMCUDA_DEVICES"])))


def launched_rank() -> tuple[int | None, int]:
    """The rank and the world size that torchrun gave this process, if it did."""
    if _WORKER not in os.environ:
        return None, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def ranks_here(world_size: int) -> int:
    return int(os.environ["LOCAL_WORLD_SIZE"]) if _WORKER in os.environ else world_size
