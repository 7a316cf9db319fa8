"""A Jupyter kernel for bash, which Debian does not package.

One shell sources each cell from a file. It is interactive, so that an interrupt or a mistake
ends the cell and not the shell, but it has no terminal, so stdout and stderr stay apart.
"""

import contextlib
import fcntl
import os
import re
import secrets
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from .inside import App, Changes, Sandbox

# isort: split
from ipykernel.kernelbase import Kernel

# The shell's extra descriptors lie above those that scripts pick.
FIRST_FD = 230
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
ENVIRONMENT = dict(os.environ)  # before ipykernel adds to it


def assignments(variables: dict[str, str]) -> str:
    usable = (name for name in variables if NAME.fullmatch(name))
    return " ".join(f"{name}={shlex.quote(variables[name])}" for name in usable)


class Shell:
    def __init__(self, directory: Path) -> None:
        self.sandbox = Sandbox()
        self._cell, self._wrapper = directory / "cell", directory / "wrapper"
        self._reports, writer = os.pipe()
        self._stderr_fd, self._report_fd = (
            fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, FIRST_FD) for fd in (2, writer)
        )
        self._process = subprocess.Popen(
            ["bash", "--norc", "--noediting", "+m", "+H", "+o", "history", "-i"],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # prompts
            bufsize=0,
            pass_fds=(self._stderr_fd, self._report_fd),
            env=ENVIRONMENT,
        )
        for fd in writer, self._stderr_fd, self._report_fd:
            os.close(fd)
        self._ended = os.pidfd_open(self._process.pid)

    def close_if_ended(self) -> bool:
        if self._process.poll() is None:
            return False
        os.close(self._reports)
        os.close(self._ended)
        return True

    def run(self, code: str, changes: Changes) -> int:
        """Returns the status of the cell's last command, or of the shell if that has ended."""
        self._write(code, changes)
        mark = secrets.token_hex(8)
        report = f'\\builtin echo "{mark} $?" >&{self._report_fd}\n'
        # The shell gets the interrupt too, and drops whichever line it is reading.
        signal.signal(signal.SIGINT, lambda *_: self._type("\n" + report))
        self._type(f"\\. {shlex.quote(str(self._wrapper))}\n{report}")
        said = ""
        while not (found := re.search(rf"{mark} (\d+)\n", said)):
            ready, _, _ = select.select([self._reports, self._ended], [], [])
            if self._reports not in ready or not (more := os.read(self._reports, 4096)):
                status = self._process.wait()
                return status if status >= 0 else 128 - status
            said += more.decode()
        return int(found[1])

    def _write(self, code: str, changes: Changes) -> None:
        self._cell.write_bytes(code.replace("\r\n", "\n").encode())
        lines = []
        if changes.reseed:
            lines.append(f"RANDOM={secrets.randbits(31)}")
        if lasting := assignments(changes.lasting):
            lines.append(f"\\export {lasting}")
        lines.append(
            f"{assignments(changes.own)} \\. {shlex.quote(str(self._cell))} </dev/null"
            f" 2>&{self._stderr_fd} {self._stderr_fd}>&- {self._report_fd}>&-\n"
        )
        self._wrapper.write_bytes("\n".join(lines).encode())

    def _type(self, text: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # run finds that it has ended
            self._process.stdin.write(text.encode())


class BashKernel(Kernel):
    implementation = "aenv"
    implementation_version = "1"
    language_info = {"name": "bash", "mimetype": "text/x-sh", "file_extension": ".sh"}
    banner = ""
    bash: Shell | None = None

    async def do_execute(self, code: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        app, request = App.instance(), self.get_parent("shell")
        for stream in sys.stdout, sys.stderr:
            stream.set_parent(request)  # type: ignore[union-attr]
        bash = self.bash = self.bash or Shell(Path(app.connection_file).parent)
        status = bash.run(code, bash.sandbox.changes(request))
        app.drain()
        if bash.close_if_ended():
            self.bash = None
            print("bash has exited; the next execution gets a new shell", file=sys.stderr)
        reply = {"status": "ok", "execution_count": self.execution_count}
        if status:
            reply |= {"status": "error", "ename": "ExitStatus", "evalue": str(status)}
        return reply


def main() -> None:
    app = App.instance()
    app.prepare(BashKernel)
    app.start()


if __name__ == "__main__":
    main()
