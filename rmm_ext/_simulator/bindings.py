"""Sends cuda.bindings.runtime, and the Cython code that calls it (rmm's), to the simulator.

cuda.bindings has its own static copy of the CUDA runtime, which preloading cannot reach. Its
users take their function pointers from the capsules of `cyruntime`, so those are redirected.
"""

import ctypes
from types import ModuleType


def patch(cyruntime: ModuleType) -> None:
    simulator = ctypes.CDLL("libcuda.so.1")
    set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
        ("PyCapsule_SetPointer", ctypes.pythonapi)
    )
    for name, capsule in cyruntime.__pyx_capi__.items():
        for symbol in (f"{name}_v2", name):
            if name.startswith("cuda") and hasattr(simulator, symbol):
                set_pointer(capsule, ctypes.cast(getattr(simulator, symbol), ctypes.c_void_p))
                break
