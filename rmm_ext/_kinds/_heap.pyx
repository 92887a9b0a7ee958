"""Reads the interpreter's objects without running any of their code."""

from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.string cimport memset

import ctypes
import gc
import sys
from inspect import CO_OPTIMIZED
from types import MemberDescriptorType


cdef extern from "<Python.h>":
    object PyObject_GenericGetDict(object, void*)
    void* type_of "Py_TYPE"(object)
    bint PyObject_GC_IsTracked(object)
    Py_ssize_t Py_REFCNT(PyObject*)


cdef enum:
    _REMEMBERED_TYPES = 1021

cdef object _mro_of = type.__dict__["__mro__"].__get__
cdef object _namespace_of = type.__dict__["__dict__"].__get__


def instances(*classes):
    """A list of the live instances of each class. Unlike isinstance(), it asks no `__class__`."""
    cdef list found = [[] for _ in classes]
    cdef void* unwanted[_REMEMBERED_TYPES]  # which halves the time of the search
    cdef size_t slot
    memset(unwanted, 0, sizeof(unwanted))
    for candidate in <list>gc.get_objects():
        slot = <size_t>type_of(candidate) % _REMEMBERED_TYPES
        if unwanted[slot] == type_of(candidate):
            continue
        for index, kind in enumerate(classes):
            if PyObject_TypeCheck(candidate, <PyTypeObject*>kind):
                found[index].append(candidate)
                break
        else:
            unwanted[slot] = type_of(candidate)
    return found


cdef bint _is_any(value, tuple classes):
    for kind in classes:
        if PyObject_TypeCheck(value, <PyTypeObject*>kind):
            return True
    return False


cpdef list instances_among(list values, tuple classes):
    return [value for value in values if _is_any(value, classes)]


cpdef list reach(dict parents, list children, parent):
    """Returns the children that are new and may lead further, and enters each in `parents`."""
    new = []
    for child in children:
        if not PyObject_GC_IsTracked(child):
            continue
        key = <object><size_t><PyObject*>child  # its id
        if key not in parents:
            parents[key] = child, parent
            new.append(child)
    return new


def spread(dict parents, waiting, tuple special, int most):
    """Takes steps of a breadth-first search, until the next would meet one of these classes."""
    cdef int taken = 0
    while waiting and taken < most:
        parent = waiting[0]
        children = gc.get_referents(parent)
        if _is_any(parent, special) or instances_among(children, special):
            break
        waiting.extend(reach(parents, children, waiting.popleft()))
        taken += 1
    return taken


def containers():
    """All that the collector knows but tuples: another thread cannot finish one that we hold."""
    cdef list everything = gc.get_objects()  # first, or the result would contain itself
    return [value for value in everything if type(value) is not tuple]


def variables(frame):
    """The variables of a function's frame, by name. A module's frame has none of its own."""
    code = frame.f_code
    if not code.co_flags & CO_OPTIMIZED:
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13, the frame keeps that snapshot, and with it the values, until it returns.
    if sys.version_info < (3, 13) and Py_REFCNT(<PyObject*>snapshot) == 2:
        for name in code.co_varnames + code.co_cellvars + code.co_freevars:
            snapshot.pop(name, None)
        # This writes nothing now, and keeps a debugger from writing the empty snapshot back later.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return found


def namespace(instance):
    """The instance's own `__dict__`, or an empty one."""
    try:
        return PyObject_GenericGetDict(instance, NULL)
    except AttributeError:
        return {}


def attributes(instance):
    """What is in the instance's `__dict__` and slots, by name."""
    found = dict(dict.items(namespace(instance)))
    for kind in _mro_of(type(instance)):
        for name, member in _namespace_of(kind).items():
            if type(member) is MemberDescriptorType:
                try:
                    found[name] = member.__get__(instance)
                except (AttributeError, TypeError):  # an empty slot, or another class's
                    pass
    return found
