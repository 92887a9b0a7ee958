from collections.abc import Callable

class Mapping:
    address: int
    def __init__(self, handle: bytes, device: int, release: Callable[[], object]) -> None: ...
