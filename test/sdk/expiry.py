"""Takes a bare create to its expiry, in the sync or the async SDK.

With "hurry" the deadline is brought forward instead of waited for.
"""

import asyncio
import inspect
import sys
import time

from e2b import AsyncSandbox, Sandbox, SandboxState


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def main(sdk, hurry):
    sandbox = await done(sdk.create())
    info = await done(sandbox.get_info())
    assert (info.end_at - info.started_at).total_seconds() == 300, info
    assert info.lifecycle["on_timeout"] == "pause", info
    await done(sandbox.files.write("/dev/shm/note", "still here"))
    if hurry:
        await done(sandbox.set_timeout(2))
    deadline = (await done(sandbox.get_info())).end_at.timestamp()

    while (await done(sandbox.get_info())).state == SandboxState.RUNNING:
        assert time.time() < deadline + 120, "it never expired"
        await asyncio.sleep(0.5)
    assert time.time() >= deadline, "it expired early"
    assert not await done(sandbox.is_running())

    await done(sandbox.connect())
    assert await done(sandbox.files.read("/dev/shm/note")) == "still here"
    assert await done(sandbox.kill())


asyncio.run(main(AsyncSandbox if "async" in sys.argv else Sandbox, "hurry" in sys.argv))
