"""Two facts that a stack lacks, from the job's source files if they are still there."""

import ast
import functools
from pathlib import Path
from typing import NamedTuple

from rmm_ext._base.sites import Frame

_LOOPS = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
_MOST_BYTES = 2 << 20


class Line(NamedTuple):
    class_name: str  # empty outside a class
    is_in_loop: bool


@functools.lru_cache(maxsize=4096)
def line_of(frame: Frame) -> Line | None:
    """None if the file is missing, or was edited so that another function stands there."""
    for class_name, function in _functions(frame.file):
        if function.name == frame.function and _covers(function, frame.line):
            loops = (node for node in ast.walk(function) if isinstance(node, _LOOPS))
            return Line(class_name, any(_covers(loop, frame.line) for loop in loops))
    return None


@functools.lru_cache(maxsize=64)
def _functions(file: str) -> list[tuple[str, ast.FunctionDef]]:
    path = Path(file)
    try:
        if path.suffix != ".py" or not 0 < path.stat().st_size < _MOST_BYTES:
            return []
        tree = ast.parse(path.read_bytes())
    except (OSError, ValueError, SyntaxError, RecursionError):
        return []
    return [
        (outer.name if isinstance(outer, ast.ClassDef) else "", node)
        for outer in ast.walk(tree)
        for node in ast.iter_child_nodes(outer)
        if isinstance(node, ast.FunctionDef)
    ]


def _covers(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
