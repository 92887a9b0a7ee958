"""Runs at the start of every Python under `rmm-ext fit`, which puts it on PYTHONPATH.

That may be any release of Python, so this file has only syntax that all of them know.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
try:
    from rmm_ext._fit.job import startup
except (ImportError, SyntaxError):
    pass  # another environment's Python: the command notices if it uses a GPU
else:
    startup.start()
finally:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
    _this = sys.modules.pop(__name__, None)  # the simulator has a sitecustomize of its own
    __import__("sitecustomize")
