"""Sampling stacks, and what the core makes of them."""

from libc.stdint cimport uint64_t, uintptr_t
from libcpp cimport bool
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr
from libcpp.pair cimport pair
from libcpp.string cimport string
from libcpp.vector cimport vector

from rmm_ext._native._core cimport raise_in_python

import atexit

from rmm_ext._base import sites
from rmm_ext._base.explanation import Failure
from rmm_ext._native._signals import Uninterrupted


cdef extern from "profile/sampling/python_frames.hpp" nogil:
    bool start_walking "rmm_ext::python_frames::start"() noexcept
    void stop_walking "rmm_ext::python_frames::stop"() noexcept


cdef extern from "bindings/stacks.hpp" namespace "rmm_ext" nogil:
    const size_t samples_in_capacity "rmm_ext::Profile::samples_in_capacity"

    cdef cppclass Frame:
        string file, function
        int line
        uint64_t id

    cdef cppclass Stack:
        vector[shared_ptr[const Frame]] frames
        string node
        uint64_t id

    cdef cppclass LiveBlock:
        uintptr_t address
        size_t requested_bytes, weight
        bool is_torch
        shared_ptr[const Stack] stack
        uint64_t line

    cdef cppclass Line:
        uint64_t id
        Frame frame
        string library
        size_t bytes, blocks
        bool is_estimated
        vector[string] nodes
        vector[Frame] frames
        vector[pair[Frame, size_t]] model_frames

    cdef cppclass Lines:
        vector[Line] largest
        size_t more, bytes_of_more
        vector[pair[string, size_t]] by_library

    cdef cppclass Explanation:
        Lines lines
        vector[LiveBlock] blocks
        size_t graph_bytes, stranded_bytes, idle_bytes, outside_bytes, free_bytes, total_bytes
        size_t overflow_bytes
        bool knows_free_bytes
        map[string, size_t] region_bytes, paused_bytes

    void set_sampling_interval(int, size_t) except +raise_in_python
    vector[Frame] c_frames_here "rmm_ext::frames_here"() except +raise_in_python
    Explanation c_explain "rmm_ext::explain"(int, size_t) except +raise_in_python
    string cure_other_than_less_memory(size_t, const Explanation&) except +raise_in_python
    size_t available_bytes(const Explanation&) noexcept
    void c_set_adviser "rmm_ext::set_adviser"(void (*)(int, size_t, string&) noexcept) noexcept
    vector[pair[string, size_t]] account_rows(const Explanation&) except +raise_in_python
    vector[pair[string, size_t]] region_rows(const Explanation&) except +raise_in_python
    string account_title(const Explanation&) except +raise_in_python
    string place_of(const Line&) except +raise_in_python
    string to_text(const Explanation&) except +raise_in_python


SAMPLES_IN_CAPACITY = samples_in_capacity


cdef object _frame(const Frame& frame):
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
        model_frame=_frame(line.model_frames[0].first) if line.model_frames.size() else None,
    )


cdef tuple _rows(vector[pair[string, size_t]] rows):
    return tuple([(row.first.decode(), row.second) for row in rows])


cdef tuple _shared_frames(const Stack* stack, dict known):
    """Thousands of blocks have the same few frames, so each is converted once."""
    cdef const Frame* frame
    frames = []
    for index in range(stack.frames.size()):
        frame = stack.frames[index].get()
        if frame.id not in known:
            known[frame.id] = _frame(frame[0])
        frames.append(known[frame.id])
    return tuple(frames)


cdef list _torch_blocks(vector[LiveBlock]& live):
    cdef const Stack* stack
    blocks, stacks, frames = [], {}, {}
    for index in range(live.size()):
        if not live[index].is_torch:
            continue
        fields = live[index].address, live[index].requested_bytes, live[index].weight
        stack = live[index].stack.get()
        if stack:
            if stack.id not in stacks:
                stacks[stack.id] = _shared_frames(stack, frames), not stack.node.empty()
            fields += stacks[stack.id]
        blocks.append(sites.Block(*fields))
    return blocks


cdef list _samples_by_line(Explanation& found):
    samples = {found.lines.largest[index].id: {} for index in range(found.lines.largest.size())}
    for index in range(found.blocks.size()):
        if (weights := samples.get(found.blocks[index].line)) is not None:
            weights[found.blocks[index].address] = found.blocks[index].weight
    return list(samples.values())


def frames_here():
    """This thread's frames as a sample would have them, innermost first."""
    cdef vector[Frame] frames = c_frames_here()
    return _frames(frames)


def set_interval(int device, size_t interval):
    with nogil:
        set_sampling_interval(device, interval)


def explain(int device, size_t top):
    """Most fields of an `Explanation`; PyTorch's blocks; each site's samples, address to weight."""
    cdef Explanation found
    with nogil:
        found = c_explain(device, top)
    cdef vector[Line]* lines = &found.lines.largest
    fields = dict(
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
    return fields, _torch_blocks(found.blocks), _samples_by_line(found)


cdef object _adviser = None


def set_adviser(adviser):
    """Has `adviser(message, Failure)` rewrite the message of PyTorch's out-of-memory errors."""
    global _adviser
    _adviser = adviser
    c_set_adviser(_advise)


cdef void _advise(int device, size_t request, string& message) noexcept with gil:
    try:
        message.assign(<string>Uninterrupted(_advised)(device, request, message).encode())
    except BaseException:  # the error matters more than the advice
        pass


def _advised(int device, size_t request, bytes message):
    cdef Explanation found
    with nogil:
        found = c_explain(device, 0)
    return _adviser(
        message.decode(),
        Failure(
            request_bytes=request,
            total_bytes=found.total_bytes,
            live_bytes=sum([library.second for library in found.lines.by_library]),
            available_bytes=available_bytes(found),
            is_too_much_live=cure_other_than_less_memory(request, found).empty(),
            blocks=_torch_blocks(found.blocks),
            frames=frames_here(),
        ),
    )


def stop():
    """From now on, no stack has a Python frame."""
    with nogil:
        stop_walking()


start_walking()
atexit.register(stop)
