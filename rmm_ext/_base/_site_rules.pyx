"""The core's rules for sites. This is not in _native, so that it loads without RMM."""

from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "profile/site_rules.hpp" namespace "rmm_ext::site_rules":
    cdef cppclass Frame "rmm_ext::Frame":
        string file, function

    string c_package_of "rmm_ext::site_rules::package_of"(const string&) except +
    size_t site_index(const vector[Frame]&) except +
    string caller_of_rmm(const vector[Frame]&) except +


cdef vector[Frame] _converted(frames) except *:
    cdef vector[Frame] converted = vector[Frame](<size_t>len(frames))
    for index, frame in enumerate(frames):
        converted[index].file = frame.file.encode(errors="replace")
        converted[index].function = frame.function.encode(errors="replace")
    return converted


def package_of(file):
    """None for the user's own code."""
    return c_package_of(file.encode(errors="replace")).decode() or None


def site_frame(frames):
    """The frame that is nearest to the user's own code, given the innermost first."""
    return frames[site_index(_converted(frames))] if frames else None


def library_of(frames, *, is_torch):
    """Who asked for a block: "torch", the library that called RMM, or "rmm" if the user did."""
    return "torch" if is_torch else caller_of_rmm(_converted(frames)).decode()
