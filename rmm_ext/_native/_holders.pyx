"""Finds the Python frames that hold a region. It is compiled so that torch.compile traces none."""

from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from opcode import opmap

cdef int _SUSPENDS = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
cdef int _CACHE = opmap["CACHE"], _SEND = opmap["SEND"]
cdef int _WITH_EXCEPT_START = opmap["WITH_EXCEPT_START"]

# These run a generator up to its `yield` so that other code can run inside its `with` statements.
_LENDERS = {
    ("contextlib", "__enter__"),
    ("contextlib", "__aenter__"),
    ("_pytest.fixtures", "call_fixture_func"),
}
# A decorator such as torch.no_grad() passes each `yield` on, as `yield from` does.
_TORCH_DECORATOR = ("torch.utils._contextlib", "generator_context")

cdef int _MOST_STATEMENTS = 1024
cdef dict _statements = {}


def holders_of(frame):
    """The holders of a region that `frame` enters, innermost first, each with its statement.

    The last is the `with` statement that is being entered, however indirectly, if there is one. So
    a region ends with that statement even if an interrupt keeps its `__exit__` from running.
    Before it come the generators and coroutines on the way, each of which holds the region until it
    returns.
    """
    holders = []
    while frame is not None:
        suspends = frame.f_code.co_flags & _SUSPENDS
        if not (suspends and _is_lent(frame)):
            statement = statement_at(frame)
            if statement or suspends:
                holders.append((frame, statement))
            if statement:
                break
        frame = frame.f_back
    return holders


cdef bint _is_lent(frame) except -1:
    while (caller := frame.f_back) is not None:
        function = caller.f_globals.get("__name__"), caller.f_code.co_name
        if function in _LENDERS:
            return True
        if function != _TORCH_DECORATOR and not _delegates(caller, frame):
            break
        frame = caller
    return False


cdef bint _delegates(caller, frame) except -1:
    """Whether the caller is suspended whenever the frame is: in `yield from` or `await`."""
    if frame.f_code.co_flags & CO_ASYNC_GENERATOR:  # its `yield` ends the caller's `await`
        return False
    cdef bytes bytecode = caller.f_code.co_code
    cdef int at = caller.f_lasti
    while at > 0 and bytecode[at] == _CACHE:
        at -= 2
    return bytecode[at] == _SEND


def statement_at(frame):
    """A byte for each code unit, nonzero in the `with` that the frame is entering. Else empty."""
    code, at = frame.f_code, frame.f_lasti // 2
    key = id(code), at  # generated code may have constants that cannot be hashed
    known = _statements.get(key)
    if known is None:
        if len(_statements) >= _MOST_STATEMENTS:
            _statements.clear()
        known = _statements[key] = _statement(code, at), code  # which keeps its id
    return known[0]


cdef bytes _statement(code, int at):
    """The calls of `__enter__` and `__exit__` share a source position with the statement's
    exception handler. Its body is the code whose exceptions reach that handler."""
    cdef bytes bytecode = code.co_code
    cdef list positions = list(code.co_positions())
    if 2 * len(positions) != len(bytecode) or positions[at][0] is None:  # generated code
        return b""
    handlers = _handlers(code)
    starts = {handler: unit for unit, handler in reversed(handlers.items())}
    own = {
        handler
        for handler, start in starts.items()
        if start > at
        and bytecode[2 * handler + 2] == _WITH_EXCEPT_START
        and positions[handler + 1] == positions[at]
    }
    if not own:
        return b""
    inside = bytearray(len(positions))
    for unit, position in enumerate(positions):
        handler, seen = handlers.get(unit), set()
        while handler is not None and handler not in own and handler not in seen:
            seen.add(handler)
            handler = handlers.get(handler)
        inside[unit] = handler in own or position == positions[at]
    return bytes(inside)


cdef dict _handlers(code):
    """Where an exception goes from each code unit, by the code's exception table."""
    numbers, number = [], 0
    for byte in code.co_exceptiontable:  # six bits in each, and one that says that more follow
        number = number << 6 | byte & 63
        if not byte & 64:
            numbers.append(number)
            number = 0
    return {
        unit: handler
        for start, length, handler in zip(numbers[::4], numbers[1::4], numbers[2::4])
        for unit in range(start, start + length)
    }
