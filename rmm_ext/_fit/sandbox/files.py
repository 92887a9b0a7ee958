"""Builds a view of all files in which writes go to memory, and are lost with the sandbox.

Without privileges, Linux refuses to lay an overlay over a folder that has mounts under it. Such a
folder is rebuilt entry by entry, and each of its subfolders gets an overlay of its own.
"""

import contextlib
import itertools
import os
import re
import shutil
import stat
from pathlib import Path

import psutil

from rmm_ext._fit.sandbox import linux

_DEVICES = ("null", "zero", "full", "random", "urandom")  # and so no GPU
_KERNEL_SETTINGS = ("sys", "sysrq-trigger", "irq", "bus")
_LARGEST_COPY = 16 << 20
_MOST_LISTED = 2000  # entries, since the working folder may hold a data set


def _mounts() -> dict[Path, str]:
    """The type of each mount."""
    found = {}
    for line in Path("/proc/self/mounts").read_bytes().splitlines():
        _, point, kind, *_ = line.split()
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point)
        found[Path(os.fsdecode(point))] = kind.decode()
    return found


def _make_folder(target: Path, like: Path) -> None:
    info = like.stat()
    target.mkdir(exist_ok=True)
    target.chmod(stat.S_IMODE(info.st_mode) | stat.S_IRWXU)
    with contextlib.suppress(OSError):  # only root can
        os.chown(target, info.st_uid, info.st_gid)


def _folders_below(top: Path) -> list[Path]:
    """The nearest ones first. On clusters they often belong to a project's group."""
    found, left = [top], _MOST_LISTED
    for folder in found:
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            for entry in itertools.islice(listing, left):
                left -= 1
                if entry.is_dir(follow_symlinks=False) and not os.path.ismount(entry):
                    found.append(Path(entry))
        if not left:
            break
    return found


class _View:
    def __init__(self, stage: Path, likely_written: list[Path]) -> None:
        self._mounts = _mounts()
        self._above_mounts = {parent for point in self._mounts for parent in point.parents}
        self._likely = {folder for path in likely_written for folder in (path, *path.parents)}
        self._numbers = itertools.count()
        self.root, self.layers = stage / "root", stage / "layers"
        room = psutil.virtual_memory().available // 3  # two sandboxes run at once
        linux.mount("tmpfs", stage, "tmpfs", data=f"size={room}")
        self.root.mkdir()
        self.layers.mkdir()
        linux.mount(self.root, self.root, flags=linux.BIND)  # a root must be a mount

    def inside(self, path: Path | str) -> Path:
        return self.root / Path(path).relative_to("/")

    def add(self, path: Path) -> None:
        target = self.inside(path)
        try:
            info = path.lstat()
        except OSError:  # it is gone, or the user cannot see it either
            return
        if stat.S_ISLNK(info.st_mode):
            target.symlink_to(path.readlink())
        elif stat.S_ISREG(info.st_mode):
            if info.st_size <= _LARGEST_COPY and os.access(path, os.R_OK | os.W_OK):
                shutil.copy2(path, target)
            else:
                target.touch()
                linux.bind_read_only(path, target)
        elif stat.S_ISDIR(info.st_mode):  # sockets and pipes lead outside, so they are left out
            _make_folder(target, path)
            if path in self._above_mounts or self._mounts.get(path) == "autofs":
                for entry in self.entries(path):
                    self.add(entry)
            elif os.access(path, os.X_OK):
                self._overlay(path, target)

    def entries(self, folder: Path) -> set[Path]:
        try:
            return set(folder.iterdir())
        except OSError:  # a folder may let the user in, and yet not be listed
            known = {*self._mounts, *self._above_mounts, *self._likely}
            return {path for path in known if path.parent == folder and path != folder}

    def _overlay(self, path: Path, target: Path) -> None:
        upper, work = (self.layers / str(next(self._numbers)) for _ in range(2))
        work.mkdir()
        # An overlay cannot copy another user's folder by itself, as it must for a write below.
        _make_folder(upper, path)
        for folder in sorted(each for each in self._likely if str(each).startswith(f"{path}/")):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                _make_folder(upper / folder.relative_to(path), folder)
        lower = os.open(path, os.O_PATH)  # the options cannot hold every character of a path
        try:
            layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper.name},workdir={work.name}"
            with contextlib.chdir(self.layers):
                linux.mount("overlay", target, "overlay", data=f"{layers},userxattr")
        except OSError:
            if path in self._likely:
                raise
            linux.bind_read_only(path, target)  # a file system that overlays do not support
        finally:
            os.close(lower)

    def add_kernel_folders(self) -> None:
        proc, sys, dev = map(self.inside, ("/proc", "/sys", "/dev"))
        for folder in (proc, sys, dev, dev / "pts"):
            folder.mkdir()
        linux.mount("proc", proc, "proc")
        for name in _KERNEL_SETTINGS:
            if (proc / name).exists():
                linux.bind_read_only(proc / name, proc / name)
        linux.bind_read_only(Path("/sys"), sys)
        for name in _DEVICES:
            (dev / name).touch()
            linux.mount(Path("/dev", name), dev / name, flags=linux.BIND)
        linux.mount("devpts", dev / "pts", "devpts", data="newinstance,ptmxmode=0666")
        (dev / "ptmx").symlink_to("pts/ptmx")
        (dev / "fd").symlink_to("/proc/self/fd")
        for number, name in enumerate(("stdin", "stdout", "stderr")):
            (dev / name).symlink_to(f"fd/{number}")
        self.add(Path("/dev/shm"))


def enter(stage: Path, shared: Path, likely_written: list[Path]) -> int:
    """`stage` is an empty folder to build in. Only writes to the folder `shared` are real.

    Returns the open folder that holds all other writes.
    """
    folder = Path.cwd()
    linux.mount("none", Path("/"), flags=linux.RECURSIVE | linux.PRIVATE)
    view = _View(stage, [*_folders_below(folder), shared.parent, *likely_written])
    for entry in view.entries(Path("/")):
        if entry.name not in ("proc", "sys", "dev"):
            view.add(entry)
    view.add_kernel_folders()
    linux.mount(shared, view.inside(shared), flags=linux.BIND)
    layers = os.open(view.layers, os.O_RDONLY)
    linux.change_root(view.root)
    os.chdir(folder)
    return layers
