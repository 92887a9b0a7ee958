"""Reads tensors and autograd's graphs.

This is compiled for speed, and because it runs no bytecode. So torch.compile traces none of it,
and no other Python thread runs in the middle of a function.
"""

from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject

import gc
import sys

import torch

from rmm_ext._kinds import _heap


cdef extern from "<Python.h>":
    Py_ssize_t Py_REFCNT(PyObject*)


cdef enum:
    _DEEPEST = 3  # levels of containers and of tensor subclasses; it also ends a cycle

cdef object _Tensor = torch.Tensor
cdef object _data_address = torch._C._data_address  # unlike data_ptr(), it never copies or warns
# A subclass may override these attributes, so they are read through the base.
cdef object _base = torch._C.TensorBase._base.__get__
cdef object _grad = torch._C.TensorBase.grad.__get__
cdef object _grad_fn = torch._C.TensorBase.grad_fn.__get__
cdef object _nbytes = torch._C.TensorBase.nbytes.__get__
cdef object _layout = torch._C.TensorBase.layout.__get__


def unobserved(function, *arguments):
    """Calls it with torch.compile, torch's modes and the garbage collector switched off."""
    set_compiler = torch._C._dynamo.eval_frame.set_eval_frame
    compiler, collects = set_compiler(None), gc.isenabled()
    gc.disable()
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return function(*arguments)
    finally:
        if collects:
            gc.enable()
        set_compiler(compiler)


cdef inline bint _is(value, kind):
    return PyObject_TypeCheck(value, <PyTypeObject*>kind)


cpdef list tensors_in(value, int depth=_DEEPEST):
    """The value if it is a tensor, or the tensors in its lists, tuples and dictionaries."""
    if _is(value, _Tensor):
        return [value]
    if depth and _is(value, dict):
        items = dict.values(value)
    elif depth and (_is(value, list) or _is(value, tuple)):
        items = (list if _is(value, list) else tuple).__iter__(value)
    else:
        return []
    return [tensor for item in items for tensor in tensors_in(item, depth - 1)]


cpdef list parts_of(value, int depth=_DEEPEST):
    """The address of each storage under the value's tensors, with the bytes that they use of it.

    A subclass without a storage, such as DTensor, stands for the tensors in its attributes.
    """
    cdef list parts = []
    for tensor in tensors_in(value):
        try:
            if address := _data_address(tensor):
                parts.append((address, _nbytes(tensor)))
                continue
        except RuntimeError:  # it has no storage
            pass
        if _layout(tensor) is torch.sparse_coo and type(tensor) is _Tensor:
            parts += parts_of([tensor._indices(), tensor._values()])
        elif depth and type(tensor) is not _Tensor:
            parts += parts_of(tensors_in(_heap.attributes(tensor), 1), depth - 1)
    return parts


cpdef node_of(tensor):
    try:
        return _grad_fn(tensor)
    except RuntimeError:  # a view whose base was changed in a way that autograd forbids
        return None


cpdef gradient_of(tensor):
    return _grad(tensor) if node_of(tensor) is None else None


cpdef bint backward_is_running() except -1:
    if torch._C._current_graph_task_id() != -1:
        return True
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code.co_name == "_engine_run_backward":
                return True
            frame = frame.f_back
    return False


cpdef list walk_graphs(list roots, dict seen):
    """What the autograd graphs below these nodes keep: tensors, and whatever Python has added.

    It skips the nodes in `seen`, which is by id, and adds the others. Returns None during another
    thread's backward pass, which frees saved tensors without the GIL.
    """
    if torch._C._current_graph_task_id() == -1 and backward_is_running():
        return None
    cdef list kept = [], waiting = list(roots)
    cdef dict fields_by_type = {}
    while waiting:
        node = waiting.pop()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        kind = type(node)
        if kind not in fields_by_type:
            fields_by_type[kind] = [name for name in dir(kind) if name.startswith("_raw_saved_")]
        for field in fields_by_type[kind]:
            try:
                saved = getattr(node, field)
                # Unlike unpacking, `data` runs no hook, and so recomputes and copies nothing.
                kept += [one.data for one in (saved if type(saved) is tuple else [saved])]
            except (RuntimeError, AttributeError):  # freed, or a release of torch without `data`
                pass
        if context := _heap.namespace(node):
            kept.append(context)
        waiting += [following for following, _ in node.next_functions]
    return kept


cdef class Scan:
    """The live tensors at one moment, and the live instances of the given classes.

    Of tensors other than parameters it keeps only addresses. Another thread may be training, and
    would run out of memory if its activations were kept for longer.
    """

    cdef readonly list instances, parameters
    cdef readonly list gradients  # each leaf's id, with the parts of its gradient
    cdef readonly set in_tensors, in_graphs
    cdef readonly bint has_graph, saw_graphs

    def __init__(self, *classes):
        tensors, *self.instances = _heap.instances(_Tensor, *classes)
        # The list, the loop's variable and autograd make three references to a saved tensor.
        held = {id(tensor) for tensor in <list>tensors if Py_REFCNT(<PyObject*>tensor) > 3}
        parameter = torch.nn.Parameter
        self.parameters = [tensor for tensor in tensors if _is(tensor, parameter)]
        self.gradients = []
        for leaf in tensors:
            if (gradient := gradient_of(leaf)) is not None:
                self.gradients.append((id(leaf), parts_of(gradient)))
        self.in_tensors = {address for address, _ in parts_of(tensors)}

        computed = [tensor for tensor in tensors if node_of(tensor) is not None]
        kept = walk_graphs([node_of(tensor) for tensor in computed], {})
        self.has_graph, self.saw_graphs, self.in_graphs = len(computed) > 0, kept is not None, set()
        for tensor in computed + tensors_in(kept):
            base = tensor if _base(tensor) is None else _base(tensor)
            # An input that the program keeps anyway, such as a data set, is no activation.
            if id(base) not in held or node_of(base) is not None:
                self.in_graphs.update([address for address, _ in parts_of(tensor)])
