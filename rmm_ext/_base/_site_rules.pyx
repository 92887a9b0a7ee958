"""The core's rules for sites. This is not in _native, so that it loads without RMM."""

from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "profile/site_rules.hpp" namespace "rmm_ext::site_rules":
    cdef cppclass Frame "rmm_ext::Frame":
        string file, function

    string c_package_of "rmm_ext::site_rules::package_of"(const string&) except +
    optional[size_t] site_index(const vector[Frame]&) except +
    optional[size_t] model_index(const vector[Frame]&) except +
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
    cdef optional[size_t] index = site_index(_converted(frames))
    return frames[index.value()] if index.has_value() else None


def model_frame(frames):
    """The innermost frame of a framework that the site called, such as an installed model's."""
    cdef optional[size_t] index = model_index(_converted(frames))
    return frames[index.value()] if index.has_value() else None


def library_of(frames, *, is_torch):
    """Who asked for a block: "torch", the library that called RMM, or "rmm" if the user did."""
    return "torch" if is_torch else caller_of_rmm(_converted(frames)).decode()
