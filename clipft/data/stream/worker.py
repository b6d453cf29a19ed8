"""The program that a worker process runs: pickled calls in, pickled results out, until its pipe closes."""

import contextlib
import os
import pickle
import signal
import sys
import traceback

from clipft.errors import ClipftError
from clipft.util.signals import STOP_SIGNALS


def serve() -> None:
    # These signals reach the whole process group; the trainer saves first, and then closes the pipe.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a decoder that prints must not write into a reply
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[object, Exception | None]
            try:
                reply = function(*arguments), None
            except (ClipftError, MemoryError) as error:
                reply = None, error
            except Exception:
                reply = None, RuntimeError(f"A data worker failed:\n{traceback.format_exc()}")
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            del reply, arguments
    os._exit(0)  # a normal exit would try the broken pipe again


if __name__ == "__main__":
    serve()
