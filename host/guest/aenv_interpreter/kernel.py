"""The server's end of one Jupyter kernel: its process, and the messages to and from it."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.asynchronous.client import AsyncKernelClient

from . import events

LANGUAGES = ("python", "bash")
# Code may catch an interrupt, and a kernel that has yet to begin ignores one.
INTERRUPT_SECONDS = 5
# How long one of a kernel's sockets may lag behind another, or behind its exit.
LAG_SECONDS = 0.25

Message = dict[str, Any]


@dataclass
class Execution:
    code: str
    sandbox_variables: dict[str, str]
    own_variables: dict[str, str]
    emit: Callable[[events.Event], None]
    abandoned: asyncio.Event


class KernelGone(Exception):
    def __init__(self, name: str, why: str) -> None:
        super().__init__(why)
        self.name = name


class KernelDied(KernelGone):
    def __init__(self, why: str) -> None:
        super().__init__("DeadKernelError", why)


def connect(directory: str) -> AsyncKernelClient:
    """Uses Unix sockets, since the proxy would let anyone reach a port."""
    context = zmq.asyncio.Context.instance()
    context.setsockopt(zmq.RCVHWM, 0)  # a full queue would drop output
    client = AsyncKernelClient(
        context=context,
        transport="ipc",
        ip=os.path.join(directory, "socket"),
        connection_file=os.path.join(directory, "connection.json"),
    )
    client.session.key = secrets.token_hex().encode()
    client.write_connection_file()
    client.start_channels(stdin=False, hb=False, control=False)
    return client


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}"


class Kernel:
    """Starts when made. Its caller runs one execution at a time."""

    def __init__(self, language: str, cwd: str, warm: bool = False) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="kernel-")
        self._client = connect(self._directory.name)
        module = f"{__package__}.{language}_kernel"
        # The kernel gives up this stderr once it has started.
        self._log = tempfile.TemporaryFile()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(self._client.connection_file), cwd]
            + ["--warm"] * warm,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            env={**os.environ, "JPY_PARENT_PID": str(os.getpid())},  # it ends if we do
            start_new_session=True,
        )
        self._request = ""
        self._inbox: asyncio.Queue[Message | None] = asyncio.Queue()  # None: it has ended
        self._answered = False
        self._gone: KernelGone | None = None
        self._watcher = asyncio.create_task(self._watch())
        self._greeting = asyncio.create_task(self._greet())

    async def ready(self) -> None:
        await asyncio.shield(self._greeting)
        if self._gone:
            raise self._gone

    async def run(self, execution: Execution) -> None:
        await self.ready()
        if execution.abandoned.is_set():
            return
        content = {
            "code": execution.code.removeprefix("\ufeff"),
            "silent": False,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        variables = {"sandbox": execution.sandbox_variables, "own": execution.own_variables}
        self._send("execute_request", content, {"variables": variables})
        interrupter = asyncio.create_task(self._interrupt_once_set(execution.abandoned))
        try:
            await self._relay(execution.emit)
        finally:
            self._request = ""
            interrupter.cancel()

    async def stop(self, why: KernelGone) -> None:
        self._gone = why
        self._signal(signal.SIGKILL)
        await asyncio.shield(self._watcher)

    async def _relay(self, emit: Callable[[events.Event], None]) -> None:
        idle = replied = failed = False
        try:
            while not (idle and replied):
                message = await self._receive(INTERRUPT_SECONDS if idle else None)
                kind, content = message["msg_type"], message["content"]
                if kind == "status":
                    idle = content["execution_state"] == "idle"
                elif kind == "execute_reply":
                    replied, reply = True, content
                elif event := events.translate(kind, content):
                    failed |= kind == "error"
                    emit(event)
        except TimeoutError:  # as after an interrupt at the wrong moment
            reply = {
                "status": "error",
                "ename": "KernelError",
                "evalue": "the kernel gave no reply",
            }
        if reply["status"] == "error" and not failed:  # an unknown %magic has only the reply
            emit(events.exception(reply))

    async def _greet(self) -> None:
        """Asks until it is heard on both sockets, as output is lost before then."""
        with contextlib.suppress(KernelGone):
            while not self._answered:
                self._send("kernel_info_request", {}, {})
                kinds: set[str] = set()
                with contextlib.suppress(TimeoutError):
                    while not kinds >= {"status", "kernel_info_reply"}:
                        wait = LAG_SECONDS if "kernel_info_reply" in kinds else None
                        kinds.add((await self._receive(wait))["msg_type"])
                    self._answered, self._request = True, ""

    def _send(self, kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> None:
        if self._gone:
            raise self._gone
        message = self._client.session.msg(kind, content, metadata=metadata)
        self._request, self._inbox = message["header"]["msg_id"], asyncio.Queue()
        self._client.shell_channel.send(message)

    async def _receive(self, seconds: float | None) -> Message:
        async with asyncio.timeout(seconds):
            message = await self._inbox.get()
        if message is None:
            assert self._gone is not None
            raise self._gone
        return message

    async def _pump(self, channel: Any) -> None:
        """Runs between executions too, so that a background thread's output does not pile up."""
        while True:
            try:
                message = await channel.get_msg()
            except (ValueError, TypeError):
                logging.exception("a kernel sent a bad message")
                continue
            if message["parent_header"].get("msg_id") == self._request:
                self._inbox.put_nowait(message)
            await asyncio.sleep(0)  # a ready socket would not yield

    async def _interrupt_once_set(self, abandoned: asyncio.Event) -> None:
        await abandoned.wait()
        while True:
            self._signal(signal.SIGINT)
            await asyncio.sleep(INTERRUPT_SECONDS)

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:  # until it is reaped, the group's id is its own
            os.killpg(self._process.pid, number)

    async def _watch(self) -> None:
        channels = self._client.shell_channel, self._client.iopub_channel
        pumps = [asyncio.create_task(self._pump(channel)) for channel in channels]
        await exit_of(self._process.pid)
        self._signal(signal.SIGKILL)  # for its children
        status = self._process.wait()
        if not self._gone:
            self._gone = self._explain(status)
            await asyncio.sleep(LAG_SECONDS)
        for pump in pumps:
            pump.cancel()
        await asyncio.wait(pumps)
        for channel in channels:
            channel.stop()
        self._log.close()
        self._directory.cleanup()
        self._inbox.put_nowait(None)

    def _explain(self, status: int) -> KernelDied:
        if self._answered:
            when = "during this execution" if self._request else "before this code could run"
            return KernelDied(f"the kernel {describe_exit(status)} {when}")
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return KernelDied(f"the kernel {describe_exit(status)} as it started: {said}")


async def exit_of(pid: int) -> None:
    """Waits for a child to end, and leaves it to be reaped."""
    loop, ended, fd = asyncio.get_running_loop(), asyncio.Event(), os.pidfd_open(pid)
    loop.add_reader(fd, ended.set)
    try:
        await ended.wait()
    finally:
        loop.remove_reader(fd)
        os.close(fd)
