"""From a snapshot's frames, in which Python and C++ alternate, to origins."""

import re
from typing import Any

from rmm_ext._base.sites import Frame
from rmm_ext._trace.format.events import Origin
from rmm_ext._trace.format.reader import MAX_TEXT, NUMBER_LIMIT, printable

# A script without a suffix, a notebook's cell or "<string>", and not a header such as <thread>.
_OTHER_PYTHON_FILE = re.compile(r"<.*|(.*[/\\])?[^/\\.?]+|.*\.(ipynb|pyw)")
_PYTHON_FUNCTION = re.compile(r"\w+|<[\w :]+>")
_NODE = re.compile(r"torch::autograd::(?:generated::|CppNode<(?:\w+::)*)?(\w+)>?::apply\(")
_ENGINE = "torch::autograd::Engine::evaluate_function("  # it sums gradients outside any node


class Origins:
    """Reads each object once and caches it by id, since a small pickle can repeat it very often.

    The snapshot must outlive this.
    """

    def __init__(self) -> None:
        self.numbers = {Origin(): 0}
        self._by_list: dict[int, int] = {}
        self._by_members: dict[tuple[int, ...], int] = {}
        self._frames: dict[int, Frame | str] = {}
        self._texts: dict[int, str] = {}

    def number(self, frames: Any) -> int:
        if not frames:
            return 0
        number = self._by_list.get(id(frames))
        if number is None:
            if not isinstance(frames, list | tuple):
                raise TypeError
            members = tuple(map(id, frames))
            number = self._by_members.get(members)
            if number is None:
                number = self.numbers.setdefault(self._origin(frames), len(self.numbers))
                self._by_members[members] = number
            self._by_list[id(frames)] = number
        return number

    def _origin(self, frames: Any) -> Origin:
        for frame in frames:
            if id(frame) not in self._frames:
                self._frames[id(frame)] = self._read(frame)
        found = [self._frames[id(frame)] for frame in frames]
        node = next((name for name in found if name and isinstance(name, str)), "")
        return Origin(tuple(frame for frame in found if isinstance(frame, Frame)), node)

    def _read(self, frame: Any) -> Frame | str:
        """Of a C++ frame, only the autograd node that it applies, if any."""
        file, function = self._text(frame["filename"]), self._text(frame["name"])
        line = frame["line"]
        if type(line) is not int or not 0 < line < NUMBER_LIMIT:
            line = 0
        if file.endswith(".py") or (
            line and _PYTHON_FUNCTION.fullmatch(function) and _OTHER_PYTHON_FILE.fullmatch(file)
        ):
            return Frame(file, line, function)
        if function.startswith(_ENGINE):
            return "autograd"
        node = _NODE.match(function)
        return node[1] if node else ""

    def _text(self, text: object) -> str:
        if not isinstance(text, str):
            raise TypeError
        if id(text) not in self._texts:
            half = MAX_TEXT // 2  # a path tells most at its end, and a C++ name at its start
            short = text if len(text) <= MAX_TEXT else f"{text[: half - 3]}...{text[-half:]}"
            self._texts[id(text)] = printable(short)
        return self._texts[id(text)]
