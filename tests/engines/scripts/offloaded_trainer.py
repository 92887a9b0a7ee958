"""Runs with torch_memory_saver preloaded and enabled from the start, as slime's trainers do."""

import ctypes

from torch_memory_saver import torch_memory_saver  # before torch, which it imports halfway

# isort: split
import torch

import rmm_ext
import simcuda

weights = torch.arange(1000).cuda()
of_a_library = ctypes.c_void_p()
assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(of_a_library), ctypes.c_size_t(1 << 20)) == 0
assert rmm_ext.stats().live_bytes >= weights.nbytes

torch_memory_saver.pause()
assert simcuda.used(0) == 0
torch_memory_saver.resume()
assert weights.tolist() == list(range(1000))
assert simcuda.owner(of_a_library.value) == 0
