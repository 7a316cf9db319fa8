"""fork.py, on the asynchronous SDK."""

import asyncio
import time

import scenario
from e2b import AsyncSandbox, SandboxState
from scenario import expect, expect_different

options = scenario.parse_options()
LIFETIME = 1800
few_at_once = asyncio.Semaphore(4)


async def run(sandbox: AsyncSandbox, command: str) -> str:
    async with few_at_once:
        return (await sandbox.commands.run(command)).stdout


async def probe(sandbox: AsyncSandbox) -> tuple[str, str]:
    async with few_at_once:
        asked_at = time.time()
        output = (await sandbox.commands.run(scenario.PROBE)).stdout
        return scenario.check_probe(output, asked_at, sandbox.sandbox_id)


async def states_of(sandboxes: list[AsyncSandbox]) -> list[str]:
    return await asyncio.gather(*(run(s, scenario.STATE) for s in sandboxes))


async def fork(source: AsyncSandbox) -> list[AsyncSandbox]:
    """The source's open streams carry on through a fork."""
    stream = await source.commands.run("cat", background=True, stdin=True, timeout=0)
    await source.commands.send_stdin(stream.pid, "before\n")
    children = []
    for result in await source.fork(count=options.children, timeout=LIFETIME):
        if isinstance(result, Exception):
            raise result
        children.append(result)
    await source.commands.send_stdin(stream.pid, "after\n")
    await source.commands.close_stdin(stream.pid)
    expect("the source's stream", (await stream.wait()).stdout, "before\nafter\n")
    return children


async def check_identities(family: list[AsyncSandbox]) -> None:
    """Each has the source's shape, and its own id, tokens and randomness."""
    shapes, randoms = zip(*await asyncio.gather(*map(probe, family)), strict=True)
    expect("children", len(family) - 1, options.children)
    expect("shapes", len(set(shapes)), 1)
    expect_different("ids", [s.sandbox_id for s in family])
    expect_different("signed URLs", [s.download_url("task.txt") for s in family])
    expect_different("traffic tokens", [s.traffic_access_token for s in family])
    expect_different("random bytes", randoms)


async def main() -> None:
    # A git repository, and a process whose state is only in memory.
    source = await AsyncSandbox.create(timeout=LIFETIME)
    await source.files.write("task.txt", "solve me\n")
    await source.files.write("memory_server.py", scenario.MEMORY_SERVER)
    await run(source, scenario.PREPARE)
    state = await run(source, scenario.STATE)
    print("prepared", source.sandbox_id)

    children = await fork(source)
    await check_identities([source, *children])
    print("forked", len(children), "children")

    # Each starts from the source's state, and then goes its own way.
    expect("first states", await states_of(children), [state] * len(children))
    await asyncio.gather(*(run(c, scenario.diverge(c.sandbox_id)) for c in children))
    states = await states_of(children)
    expect("states", states, [scenario.diverged(state, c.sandbox_id) for c in children])
    expect("the source's state", await run(source, scenario.STATE), state)
    print("each child diverged alone")

    sleeper, winner, *others = children
    await asyncio.gather(*(child.kill() for child in others))

    await sleeper.pause()
    if options.restart:
        await asyncio.to_thread(scenario.wait_for_restart)
    expect("a paused sandbox", (await sleeper.get_info()).state, SandboxState.PAUSED)
    sleeper = await AsyncSandbox.connect(sleeper.sandbox_id)
    expect("the resumed state", await run(sleeper, scenario.STATE), states[0])
    await probe(sleeper)
    print("resumed", sleeper.sandbox_id, "with its process alive")

    snapshot = await winner.create_snapshot()
    await winner.kill()
    clone = await AsyncSandbox.create(snapshot.snapshot_id)
    expect("the clone's state", await run(clone, scenario.STATE), states[1])
    print("created", clone.sandbox_id, "from", snapshot.snapshot_id)

    await asyncio.gather(*(sandbox.kill() for sandbox in (source, sleeper, clone)))
    await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)


asyncio.run(main())
