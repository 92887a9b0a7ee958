"""How `nvidia-smi` numbers the GPUs, whatever CUDA_VISIBLE_DEVICES says."""

import contextlib
import functools


@functools.cache
def as_nvidia_smi_numbers(uuids: tuple[str, ...]) -> tuple[dict[str, int], int]:
    """Also returns how many GPUs it lists. A MIG instance has no number."""
    import pynvml

    numbers, count = {}, 0
    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        count = pynvml.nvmlDeviceGetCount()
        for uuid in uuids:
            numbers[uuid] = pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    return numbers, count
