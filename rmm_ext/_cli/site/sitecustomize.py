"""Runs at the start of every Python under `rmm-ext run` or `env`, which put it on PYTHONPATH.

That may be any release of Python, so this file has only syntax that all of them know.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
try:
    if sys.version_info >= (3, 11):  # noqa: UP036
        __import__("_rmm_ext_waiting").wait_for_a_gpu_library()
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    # Run the sitecustomize that this one hides. If there is none, `site` ignores the error.
    _this = sys.modules.pop(__name__, None)
    __import__("sitecustomize")
