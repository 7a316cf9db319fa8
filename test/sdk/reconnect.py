"""Picks commands up again after a disconnect, a fork and a pause."""

import e2b
from e2b import Sandbox

SHELL = ["/bin/sh", "-c"]


def start(sandbox, script, **options):
    """Returns a command's handle once its first line has been read."""
    handle = sandbox.commands.run(script, background=True, stdin=True, shell=SHELL, **options)
    events = iter(handle)
    assert next(events)[0] == "first\n"
    return handle, events


def outcome(handle):
    try:
        result = handle.wait()
    except e2b.CommandExitException as failure:
        result = failure
    return result.stdout, result.stderr, result.exit_code


def release(sandbox, pid):
    """Lets a command run to its end with nobody attached."""
    sandbox.commands.send_stdin(pid, "go\n")
    while pid in [p.pid for p in sandbox.commands.list()]:
        pass


source = Sandbox.create()
script = "echo first; read x; seq 20000; echo warning >&2; exit 7"
numbers = "".join(f"{i}\n" for i in range(1, 20001))

# The source's stream carries on, and the child's copy of it is not lost.
job, _ = start(source, script, timeout=0)
(child,) = source.fork(timeout=600)
release(child, job.pid)
assert outcome(child.commands.connect(job.pid, timeout=0)) == (numbers, "warning\n", 7)
assert outcome(child.commands.connect(job.pid, timeout=0)) == ("", "", 7)
child.kill()

# One stream is given up before the pause, and the pause breaks the other.
left, _ = start(source, script, timeout=0)
left.disconnect()
source.pause()
source.connect()
for pid in job.pid, left.pid:
    release(source, pid)
source.pause()
source.connect()
for pid in job.pid, left.pid:
    assert outcome(source.commands.connect(pid, timeout=0)) == (numbers, "warning\n", 7)
source.kill()
