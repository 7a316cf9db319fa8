"""Has one sandbox do harm, and checks that its envd still answers and that its neighbour is well.

The arguments name the cases. Each harm ends when it is told to, or at its command's timeout.
"""

import contextlib
import sys
import time

from e2b import (
    CommandExitException,
    NotEnoughSpaceException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    TimeoutException,
)

LIMIT = 600
STOP = "/dev/shm/stop"
OUT_OF_MEMORY = "the guest ran out of memory"


def start(**metadata):
    sandbox = Sandbox.create(timeout=3600, metadata=metadata, request_timeout=LIMIT)
    return Sandbox.connect(sandbox.sandbox_id, timeout=3600, request_timeout=LIMIT)


def run(sandbox, command, **options):
    return sandbox.commands.run(command, **{"timeout": LIMIT, **options})


def fails(call, kind):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"there was no {kind.__name__}")


def until(what, condition):
    deadline = time.monotonic() + LIMIT
    while not condition():
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(0.5)


def count(sandbox, file, name):
    lines = sandbox.files.read(f"/sys/fs/cgroup/commands/{file}").splitlines()
    return int(dict(line.split() for line in lines)[name])


def both_answer(sandbox):
    began = time.monotonic()
    assert sandbox.is_running()
    sandbox.commands.list()
    word = str(time.time())
    sandbox.files.write("/dev/shm/probe", word)
    assert sandbox.files.read("/dev/shm/probe") == word
    print(f"  envd answered four calls in {time.monotonic() - began:.1f} s")
    assert run(neighbour, f"echo {word} >probe && sync probe && cat probe").stdout == word + "\n"


@contextlib.contextmanager
def harm(sandbox, command):
    handle = run(sandbox, command, user="root", background=True)
    yield
    both_answer(sandbox)
    sandbox.files.write(STOP, "")
    with contextlib.suppress(CommandExitException):
        handle.wait()
    sandbox.files.remove(STOP)


def endings(sandbox):
    """An out-of-memory kill, another kill and a timeout each read differently."""
    hog = "head -c 700M /dev/zero | tail -n 1 | wc -c; exit ${PIPESTATUS[1]}"
    error = fails(lambda: run(sandbox, hog), CommandExitException)
    assert error.exit_code == 137 and OUT_OF_MEMORY in error.error, error.error
    error = fails(lambda: run(sandbox, "kill -9 $$"), CommandExitException)
    assert error.error == "signal: killed", error.error
    error = fails(lambda: run(sandbox, "sleep 600", timeout=1), TimeoutException)
    assert type(error) is TimeoutException, repr(error)
    both_answer(sandbox)


def cpu(sandbox):
    def runnable():
        return int(sandbox.files.read("/proc/loadavg").split()[3].split("/")[0])

    with harm(sandbox, f"for i in $(seq 100); do while [ ! -e {STOP} ]; do :; done & done; wait"):
        until("100 busy processes", lambda: runnable() >= 100)
        assert run(sandbox, "echo served").stdout == "served\n"


def memory(sandbox):
    """Files in memory are the worst of it, since no kill frees them."""
    hoard = "mkdir /hoard && mount -t tmpfs -o size=700m hoard /hoard"
    hoard += " && exec head -c 700M /dev/zero >/hoard/all"
    error = fails(lambda: run(sandbox, hoard, user="root"), CommandExitException)
    assert error.exit_code == -1 and OUT_OF_MEMORY in error.error, error.error
    both_answer(sandbox)
    sandbox.files.remove("/hoard/all", user="root")


def disk(sandbox):
    fill = """mkdir /fill
        for size in 1G 16M 256K; do while fallocate -l $size $(mktemp -p /fill); do :; done; done
        head -c 64M /dev/zero >/fill/rest"""
    error = fails(lambda: run(sandbox, fill, user="root"), CommandExitException)
    assert "No space left" in error.stderr, error.stderr
    more = "x" * (4 << 20)
    fails(lambda: sandbox.files.write("/fill/more", more, user="root"), NotEnoughSpaceException)
    both_answer(sandbox)
    run(sandbox, "rm -r /fill", user="root")


def forks(sandbox):
    def stopped():
        return count(sandbox, "pids.events", "max") + count(sandbox, "memory.events", "oom_kill")

    before = stopped()
    with harm(sandbox, f"exec 2>/dev/null; b() {{ while [ ! -e {STOP} ]; do b & done; }}; b"):
        until("the forks meet a limit", lambda: stopped() > before + 10)
        print("  processes:", sandbox.files.read("/sys/fs/cgroup/commands/pids.current").strip())


def console(sandbox):
    def sent():
        ports = sandbox.files.read("/proc/tty/driver/serial", user="root")
        return int(ports.split("tx:")[1].split()[0])

    write = "printf %04000d 0 >/dev/console; printf '<0>%0900d\\n' 0 >/dev/kmsg"
    with harm(sandbox, f"while [ ! -e {STOP} ]; do {write}; done"):
        until("256 KiB on the console", lambda: sent() > 256 << 10)


def shell(sandbox):
    replace = "mv /bin/bash /bin/bash.kept && echo junk >/bin/bash && chmod +x /bin/bash"
    run(sandbox, replace, user="root")
    error = fails(lambda: run(sandbox, "true"), SandboxException)
    assert "exec format error" in str(error), error
    both_answer(sandbox)
    sandbox.pause()
    sandbox.connect(timeout=3600)
    sandbox.files.remove("/bin/bash", user="root")
    run(sandbox, "mv /bin/bash.kept /bin/bash", user="root")  # in the static bash


def lost(sandbox):
    """The test kills the VMM, as a fault of the host's. A kill by the owner reads otherwise."""
    handle = run(sandbox, "sleep 600", background=True)
    neighbour.kill()
    print("kill the VMM", flush=True)
    fails(handle.wait, SandboxNotRunningException)
    error = fails(sandbox.get_info, SandboxException)
    assert error.status_code == 410 and "signal: killed" in str(error), repr(error)
    fails(neighbour.get_info, SandboxNotFoundException)
    sys.exit()


neighbour = start()
hostile = start(**{"aenv.memoryMB": "256"})
for case in sys.argv[1:]:
    began = time.monotonic()
    globals()[case](hostile)
    assert run(hostile, "echo well").stdout == "well\n"
    print(f"{case}: {time.monotonic() - began:.1f} s", flush=True)
