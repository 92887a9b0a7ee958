"""One process on one GPU, as the report shows it."""

from dataclasses import dataclass

from rmm_ext._trace.analysis.usage import Trace, Usage

_TIME_UNITS = {"days": 86400, "h": 3600, "min": 60, "s": 1}


@dataclass
class Row:
    name: str
    trace: Trace
    usage: Usage
    gpu: str  # the physical one, as far as the trace tells
    is_stray: bool
    start_time: int  # of the run's first event, from which times are shown
    is_outlier: bool = False

    def seconds(self, time: int) -> float:
        return (time - self.start_time) / 1e9

    def when(self, time: int) -> str:
        if self.usage.is_timed:
            return duration(self.seconds(time))
        return f"event {(time - self.start_time) // 1000:,}"

    @property
    def capacity(self) -> int | None:
        gpu = self.trace.process.gpus.get(self.usage.device)
        return gpu.capacity if gpu else None

    @property
    def is_sampled(self) -> bool:
        """Whether the trace has only totals, and no blocks."""
        return bool(self.trace.process.sample_ms)

    @property
    def allocations(self) -> int | None:
        gpu = self.trace.process.gpus.get(self.usage.device)
        return (gpu.allocations if gpu else None) if self.is_sampled else self.usage.allocations

    @property
    def marks(self) -> list[str]:
        marks = {
            "out of memory": self.usage.failures > 0,
            "wrong GPU": self.is_stray,
            "outlier": self.is_outlier,
            "cut short": not self.trace.complete,
        }
        return [mark for mark, applies in marks.items() if applies]


def time_unit(seconds: float) -> tuple[str, int]:
    return next((unit for unit in _TIME_UNITS.items() if seconds >= 3 * unit[1]), ("s", 1))


def duration(seconds: float, digits: int = 2) -> str:
    name, size = time_unit(seconds)
    return f"{seconds / size:,.{digits}f} {name}"
