"""Compiling and caching the adaptor. Most tests use a compiler that copies a finished binary."""

import contextlib
import errno
import fcntl
import os
import shlex
import shutil
import signal
import stat
import tempfile
import time
from pathlib import Path

import pytest
import torch

from pytorch.helpers import FORK, in_fork, started
from rmm_ext._adaptor import builder, cache, choice, toolchain
from rmm_ext._base.errors import AdaptorError
from rmm_ext._cli import main
from rmm_ext.allocators.torch import rmm_torch_allocator
from support import no_driver, run, run_python


@pytest.fixture(scope="module")
def binary():
    return builder.build()


class Compiler:
    def __init__(self, folder, binary):
        self.path, self.log, self.binary = folder / "fake c++", folder / "runs", binary
        self.log.touch()
        self.does("")

    def does(self, first):
        """The shell commands that it runs before it writes its output."""
        log, binary = shlex.quote(str(self.log)), shlex.quote(str(self.binary))
        self.path.write_text(
            f'#!/bin/sh\necho $$ >> {log}\nfor output; do :; done\n{first}\ncp {binary} "$output"\n'
        )
        self.path.chmod(0o755)

    @property
    def runs(self):
        return len(self.log.read_text().split())


@pytest.fixture
def compiler(binary, tmp_path, monkeypatch):
    """Also gives the test an empty home and temporary folder."""
    for name in ("home", "tmp"):
        (tmp_path / name).mkdir(mode=0o700)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    for name in ("RMM_EXT_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    compiler = Compiler(tmp_path, binary)
    monkeypatch.setenv("CXX", shlex.quote(str(compiler.path)))
    return compiler


def test_importing_touches_no_gpu_and_compiles_nothing(tmp_path):
    code = """
import sys
from rmm_ext.allocators.torch import rmm_torch_allocator
assert rmm_torch_allocator is not None
assert not {"rmm_ext._native._hooks", "rmm_ext._native._resource"} & set(sys.modules)
assert sys.modules["rmm_ext._adaptor.choice"].made is None
"""
    result = run_python("-c", code, env=no_driver() | {"RMM_EXT_CACHE_DIR": tmp_path / "cache"})
    assert result.stderr == ""
    assert not (tmp_path / "cache").exists()


def test_the_first_use_compiles_with_one_line_of_notice_and_later_ones_do_not(compiler, capfd):
    assert builder.status().path is None
    assert compiler.runs == 0
    in_fork(lambda: bool(rmm_torch_allocator.allocator()))
    (notice,) = capfd.readouterr().err.splitlines()
    assert "compiling the PyTorch adaptor" in notice

    compiler.path.unlink()
    assert rmm_torch_allocator.allocator() is rmm_torch_allocator.allocator()
    assert choice.made.is_adaptor
    assert capfd.readouterr().err == ""
    status = builder.status()
    assert status.path.parent == status.cache == Path.home() / ".cache/rmm_ext"
    assert status.problem is None


def test_the_binary_names_no_folder_to_load_from(binary):
    dynamic = run(["readelf", "--dynamic", binary]).stdout
    assert "librmm_ext.so" in dynamic
    assert "/" not in "".join(line for line in dynamic.splitlines() if "[" in line)


@pytest.mark.parametrize("change", ["torch", "commit", "python", "source"])
def test_the_cache_is_by_torch_build_python_and_source(compiler, monkeypatch, tmp_path, change):
    before = builder.build()
    monkeypatch.setattr(toolchain, "SOURCES", shutil.copytree(toolchain.SOURCES, tmp_path / "src"))
    assert builder.build() == before
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "2.99.0a0+git/odd name")
    elif change == "commit":
        monkeypatch.setattr(torch.version, "git_version", "0" * 40)
    elif change == "python":
        monkeypatch.setitem(builder.sysconfig.get_config_vars(), "SOABI", "cpython-399")
    else:
        with open(tmp_path / "src/history.hpp", "a") as source:
            source.write("\n")
    assert builder.build() != before
    assert compiler.runs == 2
    assert cache.is_intact(before)


def build_together(ranks):
    barrier = FORK.Barrier(ranks)

    def rank():
        barrier.wait()
        try:
            return builder.build()
        except AdaptorError as error:
            return str(error)

    with contextlib.ExitStack() as stack:
        results = [stack.enter_context(started(rank)) for _ in range(ranks)]
        return {result() for result in results}


def test_sixteen_ranks_compile_once(compiler):
    compiler.does("sleep 1")
    assert build_together(16) == {builder.status().path}
    assert compiler.runs == 1


def test_ranks_that_wait_for_a_failing_build_do_not_repeat_it_but_a_later_run_does(compiler):
    compiler.does("sleep 3; echo 'module.cpp:1: error: no such member'; exit 1")
    (message,) = build_together(4)
    assert "error: no such member" in message
    assert compiler.runs == 1
    compiler.does("")
    assert cache.is_intact(builder.build())


def test_a_killed_build_does_no_harm(compiler):
    compiler.does('echo half > "$output"; exec sleep 60')
    process = FORK.Process(target=builder.build)
    process.start()
    while compiler.runs == 0:
        time.sleep(0.01)
    process.kill()
    process.join()
    try:  # its compiler is still running
        compiler.path.unlink()
        compiler.does("")
        assert builder.status().path is None
        assert cache.is_intact(builder.build())
    finally:
        os.kill(int(compiler.log.read_text().split()[0]), signal.SIGKILL)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:9000] + b"oops" + b[9004:]],
    ids=["empty", "cut short", "altered"],
)
def test_a_damaged_entry_is_built_again(compiler, damage):
    entry = builder.build()
    intact = entry.read_bytes()
    entry.write_bytes(damage(intact))
    assert builder.status().path is None
    assert builder.build().read_bytes() == intact


def test_a_folder_in_an_entrys_place_does_no_harm(compiler):
    entry = builder.build()
    entry.unlink()
    entry.mkdir()
    assert cache.is_intact(builder.build())


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["entry", "folder", "parent"])
@pytest.mark.parametrize("who", ["anyone", "a group", "its owner"])
def test_a_cache_that_another_user_can_write_is_not_loaded(compiler, monkeypatch, depth, who):
    entry = builder.build()
    exposed, lstat = (entry, *entry.parents)[depth], Path.lstat

    def foreign_lstat(path):  # only root could really give a file away
        fields = list(lstat(path))
        if path == exposed and fields[stat.ST_INO] == inode:
            fields[stat.ST_GID if who == "a group" else stat.ST_UID] = 54321
        return os.stat_result(fields)

    inode = exposed.stat().st_ino
    exposed.chmod({"anyone": 0o757, "a group": 0o775, "its owner": 0o755}[who])
    if who != "anyone":
        monkeypatch.setattr(Path, "lstat", foreign_lstat)
    assert builder.status().path is None
    assert (builder.build() == entry) == (depth == 0)  # an entry can be replaced
    assert compiler.runs == 2


@pytest.mark.parametrize("depth", [0, 1, 2], ids=["entry", "folder", "parent"])
def test_a_group_writable_cache_is_blamed_and_not_the_compiler(
    compiler, monkeypatch, tmp_path, capsys, depth
):
    monkeypatch.setenv("RMM_EXT_CACHE_DIR", str(tmp_path / "opt/cache"))
    monkeypatch.setattr(cache, "_is_personal_group", lambda gid: False)
    entry = builder.build_ahead()
    exposed = (entry, *entry.parents)[depth]
    exposed.chmod(0o775)
    fault = f"{exposed} is writable by its group. Run `chmod go-w {exposed}`"

    if depth:  # an entry would just be replaced
        assert main(["build"]) == 1
        assert fault in capsys.readouterr().err
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(AdaptorError, match=r"^the cache cannot be trusted"):
        builder.build()
    assert fault in builder.status().problem
    exposed.chmod(0o755)
    assert (builder.build_ahead(), compiler.runs) == (entry, 1)


def test_building_ahead_fills_the_named_folder_and_no_other(compiler, monkeypatch, tmp_path):
    make_read_only(monkeypatch, Path.home())
    assert builder.build_ahead().is_relative_to(tmp_path / "tmp")
    monkeypatch.setenv("RMM_EXT_CACHE_DIR", "~/cache")
    with pytest.raises(AdaptorError, match="cannot be kept in .*home/cache"):
        builder.build_ahead()
    monkeypatch.setenv("RMM_EXT_CACHE_DIR", str(tmp_path / "image"))
    entry = builder.build_ahead()
    assert (entry.parent, cache.is_intact(entry), compiler.runs) == (tmp_path / "image", True, 1)


def test_a_loose_umask_does_not_spoil_the_cache(compiler):
    os.umask(0)
    assert builder.build().is_relative_to(Path.home())


def make_read_only(monkeypatch, folder):
    """Root ignores permissions, so this answers as a read-only mount would."""
    access = os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode, **options: (
            access(path, mode, **options)
            and not (mode & os.W_OK and Path(path).is_relative_to(folder))
        ),
    )


def test_with_a_read_only_home_the_temporary_folder_is_used(compiler, monkeypatch, tmp_path):
    make_read_only(monkeypatch, Path.home())
    assert builder.build() == builder.build()
    assert builder.status().path.is_relative_to(tmp_path / "tmp")
    assert compiler.runs == 1
    assert not any(Path.home().iterdir())


def test_an_image_is_built_ahead_and_then_read_only(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("RMM_EXT_CACHE_DIR", f" {tmp_path}/opt/cache ")
    entry = builder.build()
    assert entry.parent == tmp_path / "opt/cache"
    assert entry.stat().st_mode & stat.S_IROTH
    make_read_only(monkeypatch, tmp_path)
    compiler.path.unlink()
    assert builder.build() == entry


def test_with_nowhere_to_write_the_error_names_the_variable(compiler, monkeypatch, tmp_path):
    make_read_only(monkeypatch, tmp_path)
    with pytest.raises(AdaptorError, match="Set RMM_EXT_CACHE_DIR") as caught:
        builder.build()
    assert builder.status().problem == str(caught.value)


def test_a_file_system_without_locks_does_no_harm(compiler, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    (entry,) = build_together(3)
    assert cache.is_intact(entry)


@pytest.mark.parametrize(
    ("lack", "cure"),
    [
        (lambda patch: patch.setenv("CXX", "no-such-compiler"), "CXX names 'no-such-compiler'"),
        (lambda patch: patch.setenv("CXX", "g++ 'open"), "is not a command"),
        (lambda patch: (patch.delenv("CXX"), patch.setenv("PATH", "")), "Install g++"),
        (lambda patch: patch.setattr(toolchain.sysconfig, "get_path", str), "python3-dev"),
        (lambda patch: patch.setattr(torch.version, "cuda", "99.0"), "nvidia-cuda-runtime==99"),
        (lambda patch: patch.setattr(torch.version, "cuda", None), "a CUDA build of PyTorch"),
        (lambda patch: patch.setattr(torch, "__version__", "2.9.1"), "torch 2.10 or later"),
    ],
)
def test_what_is_missing_is_named_with_its_cure(compiler, monkeypatch, lack, cure):
    lack(monkeypatch)
    with pytest.raises(AdaptorError) as caught:
        builder.build()
    assert cure in str(caught.value)
    assert builder.status().problem == str(caught.value)


def test_a_binary_that_does_not_load_is_an_adaptor_error(compiler):
    compiler.does('echo "not a library" > "$output"; exit')
    with pytest.raises(AdaptorError, match="does not load into this process"):
        builder.load()
