"""How a workload is measured under an allocator."""
