"""Keeps a Dask cluster's processes on loopback. The simulator's sitecustomize runs this one."""

import socket
import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.bind") and arguments[0].family != socket.AF_UNIX:
        host = arguments[1][0]
        if host not in ("127.0.0.1", "::1"):
            print(f"not on loopback: {event} {host!r}", file=sys.stderr)
            raise OSError(f"{host!r} is not loopback")


sys.addaudithook(refuse_other_hosts)
