"""The trace recorder of _cpp/trace."""

from libc.stdint cimport uint8_t, uint16_t, uint64_t
from libc.string cimport memset
from libcpp.string cimport string


cdef extern from "trace/recorder.hpp" nogil:
    void c_record "rmm_ext::trace::record"(
        const string& path, const string& description, size_t keep_bytes
    ) except +
    void c_mark_step "rmm_ext::trace::mark_step"() except +
    void c_finish "rmm_ext::trace::finish"() except +


cdef extern from "trace/writer.hpp" namespace "rmm_ext::trace" nogil:
    ctypedef uint8_t Kind "rmm_ext::trace::Record::Kind"

    cdef cppclass Record:
        uint64_t time_ns, address, bytes
        uint16_t device
        Kind kind
        uint8_t is_torch

    cdef cppclass Origin:
        pass

    cdef cppclass Writer:
        Writer(const string& path, size_t keep_bytes) except +
        void add_description(const string& json) except +
        void add_event(const Record& record, const Origin& origin) except +
        void flush() except +
        void finish() except +


cdef class TraceWriter:
    """Writes the events that Python gives it, from one thread at a time. If the system refuses, a
    method raises RuntimeError. Only `close` ends it, so that a fork's exit leaves the files alone.
    """

    cdef Writer* _writer

    def __cinit__(self, bytes path, size_t keep_bytes):
        self._writer = new Writer(path, keep_bytes)

    def add_description(self, bytes description):
        self._open().add_description(description)

    def add_event(self, time_ns, device, uint8_t kind, address, size, is_torch):
        cdef Record event
        cdef Origin none
        cdef Writer* writer = self._open()
        memset(<void*>&event, 0, sizeof(event))
        event.time_ns, event.device, event.kind = time_ns, device, <Kind>kind
        event.address, event.bytes, event.is_torch = address, size, is_torch
        with nogil:
            writer.add_event(event, none)

    def flush(self):
        cdef Writer* writer = self._open()
        with nogil:
            writer.flush()

    def finish(self):
        self._open().finish()

    def close(self):
        del self._writer
        self._writer = NULL

    cdef Writer* _open(self) except NULL:
        if not self._writer:
            raise ValueError("the trace is closed")
        return self._writer


def record(bytes path, bytes description, size_t keep_bytes):
    # With the GIL held, no Python thread can fork while this has the recorder's lock.
    c_record(path, description, keep_bytes)


def mark_step():
    with nogil:
        c_mark_step()


def finish():
    with nogil:
        c_finish()
