"""On glibc, log the native stack of a thread that crashes or hangs: it names the library."""

import ctypes
import os
import signal
import sys
import threading

DEPTH = 64
handlers: list[object] = []  # ctypes frees a callback that nothing refers to


def install() -> None:
    """Call this before faulthandler is enabled, which hands each signal on to us."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "backtrace"):
        return
    frames = (ctypes.c_void_p * DEPTH)()
    libc.backtrace(frames, DEPTH)  # the first call loads a library, which a handler must not do

    def on_signal(number: int) -> None:
        # Another thread that crashed at the same moment may be halfway through a line.
        os.write(2, f"\nNative stack of thread {threading.get_ident():#x}:\n".encode())
        libc.backtrace_symbols_fd(frames, libc.backtrace(frames, DEPTH), 2)
        if number != signal.SIGUSR1:
            libc.signal(number, None)
            signal.raise_signal(number)

    handlers.append(handler := ctypes.CFUNCTYPE(None, ctypes.c_int)(on_signal))
    for name in ("SIGSEGV", "SIGFPE", "SIGABRT", "SIGBUS", "SIGILL", "SIGUSR1"):
        libc.signal(getattr(signal, name), handler)
