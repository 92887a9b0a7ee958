"""Tells whether NCCL registers the memory of CUDA graphs, which torch's nccl2 backend has it do.

A captured collective keeps its registration, and so the pages that it had. Read in torch 2.14.
"""

import os
import re
import sys


def registers_graphs() -> bool:
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    backends = ",".join(getattr(world, "pg_backend_config", {}).values())
    names = "nccl" if os.environ.get("TORCH_DIST_USE_NCCL2") == "1" else "nccl2|nccl-lazy"
    return bool(re.search(names, backends)) and os.environ.get("NCCL_LOCAL_REGISTER") != "0"
