"""What the examples share: their options, commands and checks."""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from e2b import Sandbox

MEMORY_SERVER = Path(__file__).with_name("memory_server.py").read_text()

PREPARE = """
git init -q repo && cd repo && mv ../task.txt . && git add . &&
git -c user.name=example -c user.email=example@localhost commit -qm 'Add the task' &&
python ~/memory_server.py >/dev/null 2>&1
"""

# A guest's clock, CPUs and memory, its own id, and bytes from the kernel's generator.
PROBE = """
echo "$EPOCHREALTIME|$(nproc) $(head -1 /proc/meminfo)|$E2B_SANDBOX_ID|$SRANDOM$SRANDOM"
"""

# What it remembers, and what its repository holds.
STATE = "curl -s 127.0.0.1:7000; echo; git -C repo log --format=%s; cat repo/task.txt"


def diverge(name: str) -> str:
    return f"curl -so /dev/null 127.0.0.1:7000/{name} && echo {name} >>repo/task.txt"


def diverged(state: str, name: str) -> str:
    """What STATE prints after diverge(name), if it printed state before."""
    return state.replace("\n", f" {name}\n", 1) + name + "\n"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--children", type=int, default=16)
    parser.add_argument("--restart", action="store_true", help="stop for a restart")
    options = parser.parse_args()
    require_server()
    return options


def require_server() -> None:
    """Without these the SDK would call E2B's own hosts."""
    if not (os.getenv("E2B_API_URL") and os.getenv("E2B_SANDBOX_URL")):
        sys.exit("Export the lines that `aenv env` prints first.")


def fork(source: Sandbox, count: int, timeout: int) -> list[Sandbox]:
    """Gives every child or none. The SDK puts an error in the place of each that failed."""
    results = source.fork(count=count, timeout=timeout)
    children = [result for result in results if isinstance(result, Sandbox)]
    for result in results:
        if isinstance(result, Exception):
            for child in children:
                child.kill()
            raise result
    return children


def expect(what: str, got: object, want: object) -> None:
    if got != want:
        raise AssertionError(f"{what}: got {got!r}, want {want!r}")


def expect_different(what: str, values: Sequence[object]) -> None:
    expect(f"different {what}", len(set(values)), len(values))


def check_probe(output: str, asked_at: float, sandbox_id: str) -> tuple[str, str]:
    """Checks PROBE's clock and id, and returns the shape and the random bytes."""
    clock, shape, own_id, random = output.strip().split("|")
    expect("clock is right", asked_at - 2 < float(clock) < time.time() + 2, True)
    expect("id in the guest", own_id, sandbox_id)
    return shape, random


def wait_for_restart() -> None:
    print("Restart the server, then press Enter.", flush=True)
    input()
