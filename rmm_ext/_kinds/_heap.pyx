"""Reads the interpreter's objects without running any of their code."""

from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from libc.string cimport memset

import gc
from types import MemberDescriptorType


cdef extern from "<Python.h>":
    object PyObject_GenericGetDict(object, void*)
    void* type_of "Py_TYPE"(object)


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
