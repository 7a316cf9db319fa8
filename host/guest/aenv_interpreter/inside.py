"""What the kernels of both languages do in their own processes."""

import argparse
import codecs
import contextlib
import functools
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

# ipykernel would load its debugger, which takes longer than all the rest.
sys.modules["debugpy"] = None  # type: ignore[assignment]
from ipykernel.kernelapp import IPKernelApp  # noqa: E402

del sys.modules["debugpy"]

PIPE_BYTES = 1 << 20
# Reading a pipe no more often than this holds back a program that prints without end.
READ_SECONDS = 0.01


@dataclass
class Changes:
    """What a kernel must do before an execution."""

    lasting: dict[str, str]  # variables to set for good
    own: dict[str, str]  # variables to set until it ends
    reseed: bool  # the process has been copied into another sandbox


class Sandbox:
    """Follows the sandbox's variables, leaving alone those that only the user's code changed."""

    def __init__(self) -> None:
        self._known: dict[str, str] = {}

    def changes(self, request: dict[str, Any]) -> Changes:
        variables = request["metadata"]["variables"]
        now = variables["sandbox"]
        lasting = {name: value for name, value in now.items() if self._known.get(name) != value}
        self._known = now
        return Changes(lasting, variables["own"], reseed="E2B_SANDBOX_ID" in lasting)


class Capture:
    """Sends what is written to a descriptor to a stream of the kernel.

    ipykernel's own capture splits characters, and may deliver after the execution has ended.
    """

    def __init__(self, fd: int, stream: Any) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = threading.Lock()
        self._pipe, self._writer = os.pipe()  # kept, so that the pipe never reads as ended
        os.set_blocking(self._pipe, False)
        os.dup2(self._writer, fd)
        stream.fileno = lambda: fd
        threading.Thread(target=self._follow, daemon=True).start()

    def drain(self) -> None:
        """Returns once all that was written before the call is in the stream."""
        with self._lock, contextlib.suppress(BlockingIOError):
            if text := self._decoder.decode(os.read(self._pipe, PIPE_BYTES)):
                self._stream.write(text)

    def _follow(self) -> None:
        while select.select([self._pipe], [], []):
            self.drain()
            time.sleep(READ_SECONDS)


def pack(usual: Callable[[Any], bytes], message: Any) -> bytes:
    """The usual way loses a whole message over one lone surrogate."""
    try:
        return json.dumps(message, ensure_ascii=False, allow_nan=False).encode(errors="replace")
    except (TypeError, ValueError):  # dates, bytes and the like
        return usual(message)


class App(IPKernelApp):
    def prepare(self, kernel_class: type) -> bool:
        """Makes the kernel, and returns whether it was asked to warm up."""
        parser = argparse.ArgumentParser()
        parser.add_argument("connection_file")
        parser.add_argument("cwd")
        parser.add_argument("--warm", action="store_true")
        args = parser.parse_args()
        del sys.argv[1:]  # the user's code may parse them
        os.chdir(args.cwd)
        os.environ["PWD"] = args.cwd
        self.kernel_class, self.capture_fd_output = kernel_class, False
        self.initialize(
            [
                f"--f={args.connection_file}",
                "--HistoryManager.enabled=False",
                "--InteractiveShell.colors=nocolor",
                "--InteractiveShell.display_page=True",
                "--PlainTextFormatter.max_seq_length=0",
            ]
        )
        self.session.pack = functools.partial(pack, self.session.pack)
        self._captures = Capture(1, sys.stdout), Capture(2, sys.stderr)
        return bool(args.warm)

    def drain(self) -> None:
        for capture in self._captures:
            capture.drain()
