"""Gives rmm_ext._simulator the name `simcuda`, without importing rmm_ext."""

import os

__path__ = [os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))]

from simcuda.inspection import *  # noqa: F403
