"""Writes snapshots shaped as PyTorch's, and reports on them."""

import base64
import pickle
import re

from rmm_ext._cli import main
from rmm_ext._trace.snapshot import replay_snapshot

MIB, GIB = 1 << 20, 1 << 30


def frame(file, line, name="step"):
    return {"filename": file, "line": line, "name": name}


def stack(line):
    return [
        frame("??", 0, "torch::unwind::unwind()"),
        frame("/env/lib/python3.11/site-packages/torch/nn/functional.py", 9, "linear"),
        frame("/job/train.py", line),
        frame("./csu/libc-start.c", 392, "__libc_start_main_impl"),
    ]


def entry(action, address, size, stream=0, **more):
    return {"action": action, "addr": address, "size": size, "stream": stream, **more}


def failure(size, free):
    return {"action": "oom", "size": size, "stream": 0, "device_free": free}


def block(address, size, frames=(), state="active_allocated"):
    sizes = {"size": size, "requested_size": size}
    return {"address": address, **sizes, "state": state, "frames": list(frames)}


def segment(address, size, *blocks, **more):
    return {"device": 0, "address": address, "total_size": size, "blocks": list(blocks), **more}


def write(folder, content, name="job.pickle"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
    return path


def page_of(pickled):
    files = b'[{"name": "snapshot.pickle", "base64": "%s"}]' % base64.b64encode(pickled)
    return b"<!DOCTYPE html><script>const local_files = " + files + b"</script>"


def snapshot(segments, *histories):
    return {"segments": segments, "device_traces": list(histories)}


def trace_of(folder, segments, *histories):
    return replay_snapshot(write(folder, snapshot(segments, *histories)), "job")


def note(trace, mark):
    return " ".join(text for found, text in trace.notes if found == mark)


def report(capsys, *arguments):
    assert main(["report", *map(str, arguments)]) == 0
    return re.sub(r"\s+", " ", capsys.readouterr().out)
