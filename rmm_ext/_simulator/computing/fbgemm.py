"""FBGEMM's embedding tables, which TorchRec uses.

Their operators take each table as up to three tensors, by where it lies, and the CPU's kernels
read only the host's. So they are given the device's in its place.
"""

from collections.abc import Callable
from typing import Any

from ..operators import Operator


def adapted(operator: Operator) -> Callable[..., Any]:
    positions = operator.positions
    tables: list[list[Any]] = [
        [positions.get(name.replace("host", place)) for place in ("host", "dev", "uvm")]
        for name in positions
        if "host" in name.split("_") and name.replace("host", "dev") in positions
    ]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        for host, device, managed in tables:
            if managed is not None and args[managed] is not None and args[managed].numel():
                raise RuntimeError("SIMCUDA_COMPUTE cannot compute tables in managed memory")
            arguments[host] = args[device]
        return operator.overload(*arguments, **kwargs)

    return kernel
