"""A device's memory over time, in a bounded number of points that keep the extremes."""

import numpy as np
import numpy.typing as npt

POINT = np.dtype([("time", "i8"), ("torch", "i8"), ("other", "i8"), ("held", "i8")])
Points = npt.NDArray[np.void]

POINTS_PER_INTERVAL = 4


def thin(points: Points, intervals: int) -> Points:
    """Keeps each interval's last point, its extremes of live bytes, and its highest held bytes.

    Intervals are powers of two long and aligned, so thinning again as points arrive loses none of
    the extremes of the final, longer ones.
    """
    if len(points) <= POINTS_PER_INTERVAL * intervals:
        return points
    time = points["time"]
    shift = 0
    while (int(time[-1]) >> shift) - (int(time[0]) >> shift) >= intervals:
        shift += 1
    starts = np.flatnonzero(np.diff(time >> shift, prepend=-1))
    live = points["torch"] + points["other"]
    kept = [first_highest(values, starts) for values in (live, -live, points["held"])]
    thinned: Points = points[np.unique(np.concatenate([*kept, starts[1:] - 1, [len(points) - 1]]))]
    return thinned


def first_highest(
    values: npt.NDArray[np.int64], starts: npt.NDArray[np.intp]
) -> npt.NDArray[np.intp]:
    """The index of the highest value from each of `starts` to the next."""
    lengths = np.diff(starts, append=len(values))
    highest = np.flatnonzero(values == np.repeat(np.maximum.reduceat(values, starts), lengths))
    return highest[np.searchsorted(highest, starts)]
