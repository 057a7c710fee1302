"""Keeps a server alive until the interpreter exits, and then stops it without a hang or a crash.

A server left running crashes the process, whose exit frees llama.cpp's globals under its threads.
The only way to stop one is its destructor, which waits forever for a request in flight. But the
server's ends of its connections are in this process: once those are cut, it drops the requests.
"""

import atexit
import ctypes
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

_DESCRIPTORS = (Path("/proc/self/fd"), Path("/dev/fd"))


def keep(server: object, address: tuple[str, int]) -> None:
    """Take over `server`, which listens on `address`. The caller must drop its reference."""
    # A reference that the interpreter cannot clear, so the destructor runs below or not at all.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
    atexit.register(_stop, id(server), address, os.getpid())


def _stop(pointer: int, address: tuple[str, int], owner: int) -> None:
    folder = next((path for path in _DESCRIPTORS if path.is_dir()), None)
    # A forked child has its parent's sockets and none of its threads. Windows, which has neither
    # folder, ends the threads before it frees a library's globals.
    if os.getpid() != owner or folder is None:
        return
    # The second pass catches a connection accepted while the first was closing the listener.
    for _ in range(2):
        for entry in list(folder.iterdir()):
            _cut(int(entry.name), address)
    ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(pointer))


def _cut(descriptor: int, address: tuple[str, int]) -> None:
    with suppress(OSError):
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return
        borrowed = socket.socket(fileno=descriptor)
        try:
            if borrowed.type == socket.SOCK_STREAM and borrowed.getsockname() == address:
                borrowed.shutdown(socket.SHUT_RDWR)
        finally:
            borrowed.detach()
