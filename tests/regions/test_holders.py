"""Which code a region applies to, among generators, coroutines, wrappers and interrupts.

These depend on the release of Python and not on torch, so they run without it.
"""

import asyncio
import contextlib
import ctypes
import functools
import gc
import re
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import rmm

import rmm_ext
from rmm_ext import region

pytestmark = pytest.mark.simulated(devices=1, gib=1)


@pytest.fixture(autouse=True)
def paused_regions():
    rmm_ext.reinitialize()
    for name in "abc":
        with region(name):
            rmm_ext.pause(name)


def here():
    """The region of a request that is made now. Each is paused, so its refusal names it."""
    try:
        rmm.DeviceBuffer(size=1)
    except RuntimeError as error:
        return re.search(r'region "(.)" is paused', str(error))[1]
    return None


def on_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


@contextlib.contextmanager
def wrapped(name):
    with region(name):
        yield


@contextlib.contextmanager
def wrapped_thrice(name):
    def delegate():
        with wrapped(name):
            yield

    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.contextmanager(lambda: (yield from delegate()))())
        yield


class Own:
    def __init__(self, name):
        self.region = region(name)

    def __enter__(self):
        self.region.__enter__()

    def __exit__(self, *exception):
        self.region.__exit__(*exception)

    async def __aenter__(self):
        self.__enter__()
        await asyncio.sleep(0)

    async def __aexit__(self, *exception):
        self.__exit__(*exception)


def stacked(name):
    with contextlib.ExitStack() as stack:
        stack.enter_context(region(name))
        return stack.pop_all()


@contextlib.asynccontextmanager
async def wrapped_async(name):
    with region(name):
        await asyncio.sleep(0)
        yield


@contextlib.asynccontextmanager
async def wrapped_async_twice(name):
    async with wrapped_async(name):
        yield


STATEMENTS = [region, wrapped, wrapped_thrice, Own]
WAYS = [*STATEMENTS, stacked]


@pytest.mark.parametrize("way", WAYS)
def test_a_generator_has_its_region_only_while_it_runs(way):
    def generator():
        with way("a"):
            for _ in range(3):
                yield here()
            with way("c"):
                yield here()
        yield here()

    steps = generator()
    assert (next(steps), here()) == ("a", None)
    assert on_another_thread(lambda: (next(steps), here())) == ("a", None)
    with way("b"):
        assert [(step, here()) for step in steps] == [("a", "b"), ("c", "b"), ("b", "b")]
    assert here() is None


def test_so_has_one_that_enters_by_hand():
    def generator():
        with region("b"), contextlib.ExitStack() as stack:
            stack.enter_context(wrapped("a"))
            yield here()
            (inner := region("c")).__enter__()
            yield here()
            inner.__exit__(None, None, None)
            yield here()

    assert [(step, here()) for step in generator()] == [("a", None), ("c", None), ("a", None)]


def test_what_returns_with_a_region_open_hands_it_on():
    async def cell():  # as a notebook runs them
        region("a").__enter__()

    asyncio.run(cell())
    assert (here(), on_another_thread(here)) == ("a", None)
    with contextlib.ExitStack() as stack:
        tuple(stack.enter_context(region(name)) for name in "bc")
        assert here() == "c"


def test_a_generator_that_is_dropped_ends_at_once_and_inside_its_region():
    seen = []

    def generator(local):
        with region("a"):
            try:
                yield
            finally:
                seen.append(here())

    gc.disable()
    local = weakref.ref(held := Own("b"))
    for _ in generator(held):
        break
    del held
    assert (seen, local(), here()) == (["a"], None, None)


def test_a_context_manager_lends_no_region_of_a_generator_that_it_reads():
    def generator():
        with region("a"):
            yield

    @contextlib.contextmanager
    def primed():
        next(steps := generator())
        yield here()
        steps.close()

    with primed() as inside:
        assert (inside, here()) == (None, None)


def test_a_wrapper_has_the_region_on_both_sides_of_the_body_and_can_decorate():
    seen = []

    @contextlib.contextmanager
    def wrapper():
        with region("a"):
            seen.append(here())
            try:
                yield
            finally:
                seen.append(here())

    @wrapper()
    def decorated(fails):
        with contextlib.suppress(KeyError):
            try:
                raise KeyError
            finally:
                seen.append(here())
        return 1 / (not fails)

    decorated(fails=False)
    with pytest.raises(ZeroDivisionError):
        decorated(fails=True)
    assert (seen, here()) == (["a"] * 6, None)


def test_a_wrapper_can_step_out_and_back_in():
    entered = region("a")

    @contextlib.contextmanager
    def outside():
        entered.__exit__(None, None, None)
        yield
        entered.__enter__()

    with entered:
        with outside():
            assert here() is None
        assert here() == "a"
    assert here() is None


@pytest.fixture
def lending_fixture():
    with region("a"):
        yield


def test_a_fixture_lends_its_region_to_the_test(lending_fixture):
    assert here() == "a"


def test_a_deep_stack_keeps_its_region():
    def descend(depth):
        return descend(depth - 1) if depth else here()

    with region("a"):
        assert descend(500) == "a"


@pytest.mark.parametrize("way", [*WAYS, wrapped_async, wrapped_async_twice])
@pytest.mark.parametrize("by_stack", [False, True])
def test_each_task_has_its_own_region(way, by_stack):
    async def look():
        await asyncio.sleep(0)
        return here()

    async def task(name):
        async with contextlib.AsyncExitStack() as stack:
            manager = way(name)
            is_async = hasattr(manager, "__aenter__")
            if by_stack and is_async:
                await stack.enter_async_context(manager)
            elif by_stack:
                stack.enter_context(manager)
            elif is_async:
                async with manager:
                    return [await look() for _ in range(3)]
            else:
                with manager:
                    return [await look() for _ in range(3)]
            return [await look() for _ in range(3)]

    async def bystander():
        return [await look() for _ in range(6)]

    async def main():
        return await asyncio.gather(task("a"), task("b"), bystander())

    assert asyncio.run(main()) == [["a"] * 3, ["b"] * 3, [None] * 6]


def test_an_async_generator_lends_nothing_and_a_cancelled_task_cleans_up_inside():
    seen = []

    async def generator():
        async with wrapped_async("a"):
            yield here()
            yield here()

    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(here())

    @wrapped_async("b")
    async def cancelled():
        await wait()

    async def main():
        task = asyncio.create_task(cancelled())
        seen.extend([(step, here()) async for step in generator()])
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert seen == [("a", None), ("a", None), "b"]


def test_generators_that_share_one_object_each_leave_their_own_entry():
    shared = region("a")

    def generator():
        with shared:
            yield here()
        yield here()

    def by_hand():
        shared.__enter__()
        yield here()
        shared.__exit__(None, None, None)
        yield here()

    for make in (generator, by_hand):
        first, second = make(), make()
        assert [next(steps) for steps in (first, second, first, second)] == ["a", "a", None, None]
    with pytest.raises(RuntimeError, match="was not entered"):
        shared.__exit__(None, None, None)


@pytest.mark.parametrize("way", STATEMENTS)
def test_an_interrupt_as_the_body_ends_leaves_no_region_open(way):
    class Trigger:
        """Python handles signals after a call, but not after an operator."""

        __neg__ = staticmethod(functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT))

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt) as caught, way("a"):
        _ = -Trigger()
    assert (here(), caught.type) == (None, KeyboardInterrupt)  # with the traceback still held


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", STATEMENTS)
def test_nor_does_one_at_any_other_instruction(way):
    def job():
        with way("a"):
            pass

    def interrupt_at(step):
        def trace(frame, event, _):
            nonlocal step
            frame.f_trace_opcodes = True
            step -= event == "opcode"
            if step == 0:
                raise KeyboardInterrupt
            return trace

        sys._getframe().f_trace_opcodes = True  # or Python 3.12 sends no such events
        sys.settrace(trace)
        try:
            job()
        except KeyboardInterrupt:
            assert here() is None
            return True
        finally:
            sys.settrace(None)
        return False

    step = 1
    while interrupt_at(step):
        step += 1
    assert step > 8


def test_an_exit_stack_that_never_closed_leaves_its_region_when_it_goes():
    stack = contextlib.ExitStack()
    stack.enter_context(region("a"))
    assert here() == "a"
    del stack
    assert here() is None
