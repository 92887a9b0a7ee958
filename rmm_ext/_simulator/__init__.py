"""Simulated GPUs, on which `rmm-ext fit` and the tests run. docs/simulator.md describes them.

Programs also import this package as `simcuda` (see `site/`), in environments that may have no
rmm_ext. It therefore uses relative imports only, and nothing else of rmm_ext.
"""
