"""Prepare a sandbox once, fork it, pause a child, and snapshot another."""

import time
from concurrent.futures import ThreadPoolExecutor

import scenario
from e2b import Sandbox, SandboxState
from scenario import expect, expect_different

options = scenario.parse_options()
LIFETIME = 1800


def run(sandbox: Sandbox, command: str) -> str:
    return sandbox.commands.run(command).stdout


def probe(sandbox: Sandbox) -> tuple[str, str]:
    asked_at = time.time()
    output = run(sandbox, scenario.PROBE)
    return scenario.check_probe(output, asked_at, sandbox.sandbox_id)


# A git repository, and a process whose state is only in memory.
source = Sandbox.create(timeout=LIFETIME)
source.files.write("task.txt", "solve me\n")
source.files.write("memory_server.py", scenario.MEMORY_SERVER)
run(source, scenario.PREPARE)
state = run(source, scenario.STATE)
print("prepared", source.sandbox_id)

# The source's open streams carry on through a fork.
stream = source.commands.run("cat", background=True, stdin=True, timeout=0)
source.commands.send_stdin(stream.pid, "before\n")
children = scenario.fork(source, options.children, LIFETIME)
source.commands.send_stdin(stream.pid, "after\n")
source.commands.close_stdin(stream.pid)
expect("the source's stream", stream.wait().stdout, "before\nafter\n")
print("forked", len(children), "children")

with ThreadPoolExecutor(4) as pool:
    # Each has the source's shape, and its own id, tokens and randomness.
    family = [source, *children]
    shapes, randoms = zip(*pool.map(probe, family), strict=True)
    expect("children", len(family) - 1, options.children)
    expect("shapes", len(set(shapes)), 1)
    expect_different("ids", [s.sandbox_id for s in family])
    expect_different("signed URLs", [s.download_url("task.txt") for s in family])
    expect_different("traffic tokens", [s.traffic_access_token for s in family])
    expect_different("random bytes", randoms)

    # Each starts from the source's state, and then goes its own way.
    for seen in pool.map(lambda c: run(c, scenario.STATE), children):
        expect("a child's first state", seen, state)
    list(pool.map(lambda c: run(c, scenario.diverge(c.sandbox_id)), children))
    states = list(pool.map(lambda c: run(c, scenario.STATE), children))
expect("states", states, [scenario.diverged(state, c.sandbox_id) for c in children])
expect("the source's state", run(source, scenario.STATE), state)
print("each child diverged alone")

sleeper, winner, *others = children
for child in others:
    child.kill()

sleeper.pause()
if options.restart:
    scenario.wait_for_restart()
expect("a paused sandbox", sleeper.get_info().state, SandboxState.PAUSED)
sleeper = Sandbox.connect(sleeper.sandbox_id)
expect("the resumed state", run(sleeper, scenario.STATE), states[0])
probe(sleeper)
print("resumed", sleeper.sandbox_id, "with its process alive")

snapshot = winner.create_snapshot()
winner.kill()
clone = Sandbox.create(snapshot.snapshot_id)
expect("the clone's state", run(clone, scenario.STATE), states[1])
print("created", clone.sandbox_id, "from", snapshot.snapshot_id)

for sandbox in (source, sleeper, clone):
    sandbox.kill()
Sandbox.delete_snapshot(snapshot.snapshot_id)
