"""A context is a lasting name for a series of kernels. It runs one execution at a time."""

import asyncio
import uuid
from collections.abc import Iterator

from . import events
from .kernel import Execution, Kernel, KernelDied, KernelGone


class Context:
    def __init__(self, language: str, cwd: str, warm: bool) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._kernel = Kernel(language, cwd, warm)
        self._turn = asyncio.Lock()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    async def ready(self) -> None:
        await self._kernel.ready()

    async def run(self, execution: Execution) -> None:
        async with self._turn:
            kernel = self._kernel
            try:
                await kernel.run(execution)
            except KernelDied as death:
                # With nobody to tell, the next execution must learn that the state is gone.
                if kernel is self._kernel and not execution.abandoned.is_set():
                    self._kernel = Kernel(self.language, self.cwd)
                execution.emit(events.error(death.name, f"{death}; the context starts afresh"))
            except KernelGone as end:
                execution.emit(events.error(end.name, str(end)))

    async def restart(self) -> None:
        old, self._kernel = self._kernel, Kernel(self.language, self.cwd)
        await old.stop(KernelGone("ContextRestarted", "the context was restarted"))
        await self.ready()

    async def close(self) -> None:
        await self._kernel.stop(KernelGone("ContextRemoved", "the context was removed"))


class Contexts:
    def __init__(self, home: str) -> None:
        self.home = home
        self._all: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}

    def __iter__(self) -> Iterator[Context]:
        return iter(self._all.values())

    def get(self, context_id: str) -> Context | None:
        return self._all.get(context_id)

    def add(self, language: str, cwd: str, warm: bool = False) -> Context:
        context = Context(language, cwd, warm)
        self._all[context.id] = context
        return context

    def default(self, language: str, warm: bool = False) -> Context:
        context = self._defaults.get(language)
        if context is None or context.id not in self._all:
            context = self._defaults[language] = self.add(language, self.home, warm)
        return context

    async def remove(self, context: Context) -> None:
        self._all.pop(context.id, None)
        await context.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.remove, list(self)))
