"""Two teams, whose keys are argv[2:4], `before` or `after` (argv[1]) a restart of their server."""

import sys
from collections.abc import Callable

from e2b import NotFoundException, RateLimitException, Sandbox, SandboxException

phase = sys.argv[1]
keys = dict(zip(["red", "blue"], sys.argv[2:4], strict=True))
other = {"red": "blue", "blue": "red"}


def failure(action: Callable[[], object]) -> Exception:
    try:
        action()
    except (NotFoundException, RateLimitException, SandboxException) as error:
        return error
    raise AssertionError("it did not fail")


def listed(team: str) -> list[str]:
    return [info.sandbox_id for info in Sandbox.list(api_key=keys[team]).next_items()]


def first(team: str) -> Sandbox:
    """Both teams give the same idempotency key, and each has a sandbox of its own for it."""
    return Sandbox.create(
        timeout=3600, idempotency_key="first", api_key=keys[team], request_timeout=600
    )


def check_hidden(sandbox_id: str, snapshot_id: str, key: str) -> None:
    """What is said of them is what is said of ids that nothing ever had."""
    calls: list[tuple[str, Callable[[str], object]]] = [
        (sandbox_id, lambda name: Sandbox.get_info(name, api_key=key)),
        (sandbox_id, lambda name: Sandbox.connect(name, api_key=key)),
        (sandbox_id, lambda name: Sandbox.pause(name, api_key=key)),
        (sandbox_id, lambda name: Sandbox.get_metrics(name, api_key=key)),
        (sandbox_id, lambda name: Sandbox.create_snapshot(name, api_key=key)),
        (snapshot_id, lambda name: Sandbox.create(name, api_key=key)),
    ]
    for name, call in calls:
        never = "a" * len(name)
        got, want = (repr(failure(lambda: call(each))) for each in (name, never))  # noqa: B023
        assert got.replace(name, never) == want, (got, want)
    assert not Sandbox.kill(sandbox_id, api_key=key)
    assert not Sandbox.delete_snapshot(snapshot_id, api_key=key)


sandboxes = {team: first(team) for team in keys}
for team, sandbox in sandboxes.items():
    if phase == "before":
        sandbox.files.write("whose", team)
        sandbox.create_snapshot(name="shared-name")
        sandbox.create_snapshot()
    assert listed(team) == [sandbox.sandbox_id]
    snapshots = Sandbox.list_snapshots(api_key=keys[team]).next_items()
    assert len(snapshots) == 2, snapshots
    [unnamed] = [each.snapshot_id.split(":")[0] for each in snapshots if not each.names]
    check_hidden(sandbox.sandbox_id, unnamed, keys[other[team]])
    assert sandbox.files.read("whose") == team

if phase == "after":
    for team, key in keys.items():
        with Sandbox.create("shared-name", api_key=key, request_timeout=600) as copy:
            assert copy.files.read("whose") == team

# Red may run two sandboxes, and keep two snapshots.
red = sandboxes["red"]
for refused, cause in [
    (lambda: red.fork(count=2, retries=0), "running sandboxes is 2, it has 1, and this needs 2"),
    (lambda: red.create_snapshot(retries=0), "templates and snapshots is 2"),
]:
    error = failure(refused)
    assert isinstance(error, RateLimitException) and cause in str(error), repr(error)
