"""Acts on a library whenever the program imports it. Importing this imports none of them."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook


@cache
def patch_after_import(library: str, patch: str) -> None:
    """Once `library` is imported, calls `patch(library)` of the module that `patch` names."""
    register_post_import_hook(f"{patch}:patch", library)


def import_after(
    library: str,
    adaptor: str,
    action: Callable[[ModuleType], object],
    load: Callable[[str], object] = import_module,
) -> None:
    """Once `library` is imported, loads `adaptor` and calls `action` with that module.

    An adaptor imports its library. If a program imports the adaptor first, it is therefore only
    half-made when the library is done, and the action has to wait for it.
    """
    register_post_import_hook(action, adaptor)
    register_post_import_hook(lambda _: load(adaptor), library)


def adapt(library: str, adaptor: str, share: Callable[[ModuleType], None]) -> None:
    """As `import_after`, for one of RMM's adaptors. If a step fails, the library stays as it is."""

    def attempt(step: Callable[[Any], object], argument: object) -> None:
        # This runs inside somebody's import statement, which must not fail on our account.
        try:
            step(argument)
        except Exception as error:
            warnings.warn(
                f"{library} keeps its own GPU memory, because {adaptor} does not work with it "
                f"({type(error).__name__}: {error}). Install a release that RMM supports.",
                RuntimeWarning,
                stacklevel=2,
            )

    def run(step: Callable[[Any], object], argument: object) -> None:
        try:
            from rmm_ext._native._signals import Uninterrupted
        except ImportError:  # RMM is missing or mismatched, which the step will report
            attempt(step, argument)
        else:  # or what a signal's handler raises would pass for the step's failure
            Uninterrupted(attempt)(step, argument)

    import_after(library, adaptor, partial(run, share), load=partial(run, import_module))
