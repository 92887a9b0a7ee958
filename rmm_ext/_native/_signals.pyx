"""Keeps signal handlers out of the Python that runs inside an allocation or a free.

Python calls a handler at the main thread's next bytecode, and what it raises cannot pass through
the C++ around such code. So handlers wait until the allocator has returned, as they do for one
that is all C++. This is Cython because it must run no bytecode itself.
"""

from cpython.exc cimport PyErr_CheckSignals, PyErr_Fetch
from cpython.object cimport PyObject

import _signal  # `signal` wraps these functions in Python


cdef extern from "<Python.h>":
    int Py_AddPendingCall(int (*)(void*) except -1, void*)
    void* PyEval_GetFrame()
    void raise_again "PyErr_Restore"(PyObject*, PyObject*, PyObject*) except *


cdef extern from "<signal.h>":
    enum: NSIG

    cdef struct Action "sigaction":
        pass

    int set_action "::sigaction"(int, const Action*, Action*)


cdef extern from "<unistd.h>":
    int getpid()
    int gettid()


# Only the main thread uses these.
cdef int _depth = 0
cdef dict _due = {}  # by signal, its handler; under zero, an exception to raise
cdef object _get_handler = _signal.getsignal
cdef object _set_handler = _signal.signal


cdef class Uninterrupted:
    """Calls a function, and then the handlers of the signals that came meanwhile.

    If the function itself raises KeyboardInterrupt or SystemExit, the call returns None, and that
    is raised once the allocator has returned.
    """

    cdef object _function

    def __cinit__(self, function):
        self._function = function

    def __call__(self, *arguments):
        # A free can come while an exception is on its way, and no Python may run over that.
        cdef PyObject* kind
        cdef PyObject* value
        cdef PyObject* traceback
        PyErr_Fetch(&kind, &value, &traceback)
        try:
            return self._call(arguments)
        finally:
            if kind:
                raise_again(kind, value, traceback)

    cdef _call(self, tuple arguments):
        global _depth
        if gettid() != getpid():
            return self._function(*arguments)
        cdef dict stand_ins = {}
        _depth += 1
        try:
            if _depth == 1:
                _hold_handlers(stand_ins)
            return self._function(*arguments)
        except (KeyboardInterrupt, SystemExit) as error:
            _due.setdefault(0, error)
        finally:
            _restore_handlers(stand_ins)
            _depth -= 1
            _schedule()


cdef class _StandIn:
    cdef object handler

    def __cinit__(self, handler):
        self.handler = handler

    def __call__(self, number, frame):
        if _depth:
            _due[number] = self.handler
        else:  # the function kept this, as the handler that came before one of its own
            self.handler(number, frame)


cdef _hold_handlers(dict stand_ins):
    try:
        PyErr_CheckSignals()  # setting a handler would do this, after we had read the old one
    except BaseException as error:
        _due.setdefault(0, error)
    for number in range(1, NSIG):
        handler = _get_handler(number)
        if callable(handler):
            stand_ins[number] = _StandIn(handler)
            _install(number, stand_ins[number])


cdef _restore_handlers(dict stand_ins):
    for number, stand_in in stand_ins.items():
        if _get_handler(number) is stand_in:
            _install(number, (<_StandIn>stand_in).handler)


cdef _install(int number, handler):
    """Changes only Python's table. The flags, or a C handler in front of Python's, stay."""
    cdef Action action
    set_action(number, NULL, &action)
    while _get_handler(number) is not handler:
        try:
            _set_handler(number, handler)
        except BaseException as error:  # from the handler of a signal that has just come
            if isinstance(error, ValueError) and error.__traceback__.tb_next is None:
                break  # its own: a program that embeds Python has another main thread
            _due.setdefault(0, error)
    set_action(number, &action, NULL)


# Not by raising the signal again: an event loop would hear of it twice.
cdef void _schedule() noexcept:
    if _due and not _depth:
        Py_AddPendingCall(_deliver, NULL)


cdef int _deliver(void* unused) except -1:
    cdef void* frame = PyEval_GetFrame()
    try:
        while _due and not _depth:
            number = min(_due)
            due = _due.pop(number)
            if number == 0:
                raise due
            due(number, <object>frame if frame else None)
    finally:
        _schedule()
    return 0
