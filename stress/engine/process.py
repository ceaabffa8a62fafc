"""Set an engine's process up: guard it first, then import the heavy libraries."""

import faulthandler
import gc
import os
import signal
import sys

from stress.system import native_stack
from stress.system.processes import die_with_parent
from stress.system.suspensions import hold_resume_signal


def main() -> None:
    # The supervisor decides what a signal means, and says so over the pipe.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    die_with_parent()  # the end of its command pipe says so too, but takes the GIL to notice
    # Whatever native code prints goes to the log, and cannot garble the events.
    commands, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # On Windows, loading a library can block on a standard input that a thread is reading.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    hold_resume_signal()
    native_stack.install()
    faulthandler.enable()
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR1, chain=bool(native_stack.handlers))

    gc.disable()  # modules stay for good, and collections would walk them again and again
    from stress.engine.server import serve

    gc.freeze()
    gc.enable()
    serve(commands, events)
