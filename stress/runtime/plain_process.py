"""A plain CPU session, for second opinions, in a process of its own.

In the engine it would count as the model's memory, hold the GIL while it loads, and share whatever
has gone wrong there.
"""

import marshal
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO, Any

import msgspec

from stress.runtime.apart import command_for
from stress.runtime.opening import throwaway_session
from stress.runtime.ort import error_text
from stress.runtime.providers import find_providers
from stress.runtime.session import Session
from stress.runtime.settings import SessionSettings
from stress.schema.errors import InputError
from stress.schema.plan import ModelPlan
from stress.system.processes import status_name
from stress.tensors.packing import packed, unpacked
from stress.tensors.types import Values, copy_of


class PlainProcess:
    """One thread at a time may use it."""

    def __init__(self, model: ModelPlan, threads: int, content: bytes | None, size: int) -> None:
        self.name, pipe = model.name, subprocess.PIPE
        self.process = subprocess.Popen(command_for(__name__), stdin=pipe, stdout=pipe)
        if problem := self.ask((msgspec.json.encode(model), threads, content, size)):
            self.close()
            raise self.no_opinion(f"failed: {problem}")

    def run(self, inputs: Values, part: int) -> Values | None:
        """None if it rejects them."""
        outputs = self.ask((packed(inputs), part))
        return None if outputs is None else unpacked(outputs)

    def ask(self, request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        with suppress(OSError, EOFError):
            send(request, self.process.stdin)
            return marshal.load(self.process.stdout)
        raise self.no_opinion(f"ended with {status_name(self.process.wait())}")

    def no_opinion(self, cause: str) -> InputError:
        return InputError(
            f"{self.name}: an input gave an error, NaN or infinity, and the plain CPU session that "
            f"had to judge it {cause.rstrip('.')}. Narrow the inputs with --range, or give files."
        )

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


def send(message: Any, pipe: IO[bytes]) -> None:
    pipe.write(marshal.dumps(message))
    pipe.flush()


def main() -> None:
    # Native code must not print into the replies, or block on the requests.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    plan, threads, content, size = marshal.load(requests)
    try:
        model = msgspec.json.decode(plan, type=ModelPlan)
        settings = SessionSettings(find_providers(model), threads)
        session = throwaway_session(model, settings, content, size).session
    except Exception as error:
        send(error_text(error), replies)
        return
    send(None, replies)
    caller = ThreadPoolExecutor(1)  # so that we see the engine end, even during a stuck call
    with suppress(EOFError):
        while True:
            caller.submit(answer, session, replies, *marshal.load(requests))
    os._exit(0)


def answer(session: Session, replies: IO[bytes], inputs: bytes, part: int) -> None:
    fed, outputs = copy_of(unpacked(inputs)), None
    with suppress(Exception):
        outputs = session.part(part).run(fed)
    send(None if outputs is None else packed(outputs), replies)
