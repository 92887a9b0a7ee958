"""Sampling stacks, and what the core makes of them."""

from libcpp cimport bool
from libcpp.map cimport map
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.vector cimport vector

from rmm_ext._native._core cimport raise_in_python

import atexit

from rmm_ext._base import sites


cdef extern from "profile/sampling/python_frames.hpp" nogil:
    bool start_walking "rmm_ext::python_frames::start"() noexcept
    void stop_walking "rmm_ext::python_frames::stop"() noexcept


cdef extern from "bindings/stacks.hpp" namespace "rmm_ext" nogil:
    const size_t samples_in_capacity "rmm_ext::Profile::samples_in_capacity"

    cdef cppclass Frame:
        string file, function
        int line

    cdef cppclass Line:
        Frame frame
        string library
        size_t bytes, blocks
        bool is_estimated
        vector[string] nodes
        vector[Frame] frames

    cdef cppclass Lines:
        vector[Line] largest
        size_t more, bytes_of_more
        vector[pair[string, size_t]] by_library

    cdef cppclass Explanation:
        Lines lines
        size_t graph_bytes, stranded_bytes, idle_bytes, outside_bytes, free_bytes, total_bytes
        size_t overflow_bytes
        bool knows_free_bytes
        map[string, size_t] region_bytes, paused_bytes

    void set_sampling_interval(int, size_t) except +raise_in_python
    vector[Frame] c_frames_here "rmm_ext::frames_here"() except +raise_in_python
    Explanation c_explain "rmm_ext::explain"(int, size_t) except +raise_in_python
    vector[pair[string, size_t]] account_rows(const Explanation&) except +raise_in_python
    vector[pair[string, size_t]] region_rows(const Explanation&) except +raise_in_python
    string account_title(const Explanation&) except +raise_in_python
    string place_of(const Line&) except +raise_in_python
    string to_text(const Explanation&) except +raise_in_python


SAMPLES_IN_CAPACITY = samples_in_capacity


cdef object _frame(Frame& frame):
    return sites.Frame(frame.file.decode(), frame.line, frame.function.decode())


cdef tuple _frames(vector[Frame]& frames):
    return tuple([_frame(frames[index]) for index in range(frames.size())])


cdef object _site(Line& line):
    return sites.Site(
        *_frame(line.frame),
        bytes=line.bytes,
        blocks=line.blocks,
        library=line.library.decode(),
        nodes=tuple([node.decode() for node in line.nodes]),
        frames=_frames(line.frames),
    )


cdef tuple _rows(vector[pair[string, size_t]] rows):
    return tuple([(row.first.decode(), row.second) for row in rows])


def frames_here():
    """This thread's frames as a sample would have them, innermost first."""
    cdef vector[Frame] frames = c_frames_here()
    return _frames(frames)


def set_interval(int device, size_t interval):
    with nogil:
        set_sampling_interval(device, interval)


def explain(int device, size_t top):
    """The fields of an `Explanation`."""
    cdef Explanation found
    with nogil:
        found = c_explain(device, top)
    cdef vector[Line]* lines = &found.lines.largest
    return dict(
        sites=tuple([_site(lines.at(index)) for index in range(lines.size())]),
        total_bytes=found.total_bytes,
        live_bytes=dict(_rows(found.lines.by_library)),
        graph_bytes=found.graph_bytes,
        stranded_bytes=found.stranded_bytes,
        idle_bytes=found.idle_bytes,
        outside_bytes=found.outside_bytes if found.knows_free_bytes else None,
        free_bytes=found.free_bytes if found.knows_free_bytes else None,
        overflow_bytes=found.overflow_bytes,
        paused_bytes=sum([paused.second for paused in found.paused_bytes]),
        region_bytes={region.first.decode(): region.second for region in found.region_bytes},
        _text=to_text(found).decode(),
        _places=tuple([
            (place_of(lines.at(index)).decode(), lines.at(index).is_estimated)
            for index in range(lines.size())
        ]),
        _more=(found.lines.more, found.lines.bytes_of_more),
        _account_title=account_title(found).decode(),
        _account=_rows(account_rows(found)),
        _regions=_rows(region_rows(found)),
    )


def stop():
    """From now on, no stack has a Python frame."""
    with nogil:
        stop_walking()


start_walking()
atexit.register(stop)
