"""Runs inside the job's processes: adapts PyTorch to a machine with no GPU, and measures it."""
