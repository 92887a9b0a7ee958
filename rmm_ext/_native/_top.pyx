"""The thread of _cpp/top, which answers `rmm-ext top`."""

from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "top/server.hpp" nogil:
    void c_serve "rmm_ext::top::serve"(long, string (*)(vector[int]) noexcept nogil) noexcept


cdef object _explain = None
cdef long _rank = -1


cdef string _call_explain(vector[int] devices) noexcept with gil:
    return _explain(devices) if _explain else b""


def serve():
    """Starts the thread, unless it runs already."""
    c_serve(_rank, _call_explain)


def describe(rank, explain):
    """`explain(devices)` returns JSON, as bytes."""
    global _explain, _rank
    _explain, _rank = explain, -1 if rank is None else rank
    serve()
