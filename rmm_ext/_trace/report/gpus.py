"""Which physical GPU each rank of a run used, and whether that was a mistake."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from rmm_ext._trace.analysis.usage import Trace


class GpuMap:
    def __init__(self, traces: Sequence[Trace]) -> None:
        # An old trace has device indices and no UUIDs. If two ranks of a host both call one index
        # their own, assume that each was shown different GPUs.
        claims: dict[tuple[str, int], set[int]] = defaultdict(set)
        for process in (trace.process for trace in traces):
            if process.device is not None and process.local_rank is not None:
                claims[process.host, process.device].add(process.local_rank)
        self._isolating_hosts = {host for (host, _), ranks in claims.items() if len(ranks) > 1}

        self._ranks_on_gpu: dict[Hashable, set[int | None]] = defaultdict(set)
        self._ranks_on_host: dict[str, set[int | None]] = defaultdict(set)
        for trace in traces:
            for usage in trace.usages:
                self._ranks_on_gpu[self._key(trace, usage.device)].add(trace.process.rank)
                self._ranks_on_host[trace.process.host].add(trace.process.rank)

    def name(self, trace: Trace, device: int) -> str:
        """What follows "GPU"."""
        if self._has_own_indices(trace):
            return f"{device} of local rank {trace.process.local_rank}"
        return trace.process.gpu_name(device)

    def is_stray(self, trace: Trace, device: int) -> bool:
        """Whether the rank used the GPU of another rank, or device 0 for lack of a choice."""
        process = trace.process
        if process.device in (None, device):
            return False
        if self._ranks_on_gpu[self._key(trace, device)] - {process.rank, None}:
            return True
        uses_its_own = any(usage.device == process.device for usage in trace.usages)
        others_are_elsewhere = len(self._ranks_on_host[process.host]) > 1
        return process.has_strayed_to_default(device) and (uses_its_own or not others_are_elsewhere)

    def _has_own_indices(self, trace: Trace) -> bool:
        process = trace.process
        has_only_indices = not process.gpus and process.local_rank is not None
        return has_only_indices and process.host in self._isolating_hosts

    def _key(self, trace: Trace, device: int) -> Hashable:
        gpu = trace.process.gpus.get(device)
        return (gpu and gpu.uuid) or (trace.process.host, self.name(trace, device))
