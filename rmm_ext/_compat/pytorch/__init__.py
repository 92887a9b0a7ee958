"""The patches of PyTorch."""
