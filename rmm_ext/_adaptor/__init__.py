"""PyTorch's full allocator interface over the hooks.

That interface changes with each release of torch, so the adaptor ships as C++ source in `src/` and
is compiled against the installed torch on first use.
"""
