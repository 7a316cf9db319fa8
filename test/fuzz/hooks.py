"""Feeds Schemathesis real ids, so that its requests get past the 404s.

It also keeps the run in bounds. Every image is in the test's own registry, and an operation that
moves a guest gets real ids only until it has done so FUZZ_BUDGET times. Each reply's operation and
status are added to the file FUZZ_TALLY.
"""

import functools
import json
import os
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any

import requests
import schemathesis

URL, REGISTRY = os.environ["FUZZ_URL"], os.environ["FUZZ_REGISTRY"]
TEAM_KEY, OPERATOR_KEY = os.environ["FUZZ_TEAM_KEY"], os.environ["FUZZ_OPERATOR_KEY"]
BUDGET = int(os.environ["FUZZ_BUDGET"])
# Whether there is time to boot a kernel, as an image, another shape or a disk alone needs.
BOOTS = os.environ["FUZZ_BOOTS"] == "true"

CREATES = {"create", "createV1", "createFromImage", "fork"}
RESUMES = {"connect", "connectV1", "resume"}
MOVES = CREATES | RESUMES | {"kill", "pause", "rollback", "snapshot", "setTimeout"}
HEAVY = MOVES | {"exportSnapshot", "startBuild", "pullImage", "verify"}
IMAGE_FIELDS = {"image", "fromimage", "aenv.image"}
BOOT_FIELDS = {"cpuCount", "memoryMB", "aenv.cpuCount", "aenv.memoryMB"}

session = requests.Session()
successes: Counter[str] = Counter()


def call(method: str, path: str, body: object = None, key: str = TEAM_KEY) -> Any:
    reply = session.request(method, URL + path, json=body, headers={"X-API-Key": key})
    if not reply.ok:
        raise RuntimeError(f"{method} {path}: {reply.text}")
    return reply.json() if reply.content else None


def new_sandbox() -> str:
    return str(call("POST", "/v2/sandboxes", {"templateID": "base", "timeout": 3600})["sandboxID"])


subject = functools.cache(new_sandbox)


def running() -> str:
    call("POST", f"/sandboxes/{subject()}/connect", {"timeout": 3600})
    return subject()


@functools.cache
def sleeper() -> str:
    sandbox = new_sandbox()
    call("POST", f"/sandboxes/{sandbox}/pause")
    return sandbox


def sandbox_for(operation: str, luck: int) -> str:
    if operation == "kill":
        return new_sandbox()
    if operation in RESUMES:
        if operation == "resume" or luck % 2:
            call("POST", f"/sandboxes/{running()}/pause")
            return subject()
    elif successes[operation] and luck % 4 == 0 and operation != "rollback":
        return sleeper()
    return running()


@functools.cache
def snapshot() -> str:
    call("POST", f"/sandboxes/{running()}/snapshots", {"name": "saved"})
    return "saved"


def spare_tag() -> str:
    call("POST", "/templates/tags", {"target": snapshot(), "tags": ["spare"]})
    return "saved:spare"


def new_build() -> dict[str, str]:
    build = call("POST", "/v3/templates", {"name": "built"})
    return {name: build[name] for name in ("templateID", "buildID")}


@functools.cache
def failed_build() -> dict[str, str]:
    build = new_build()
    path = "/v2/templates/{templateID}/builds/{buildID}".format(**build)
    call("POST", path, {"fromTemplate": "missing"})
    return build


@functools.cache
def upload() -> str:
    call("PUT", "/uploads/" + "a" * 64, "no tar")
    return "a" * 64


def new_key() -> str:
    return str(call("POST", "/keys", {"team": "spare"}, OPERATOR_KEY)["id"])


def spare_team() -> str:
    new_key()
    return "spare"


def listed_image() -> str:
    return str(call("POST", "/images", {"image": REGISTRY + "/missing"})["image"])


def real_things(operation: str, luck: int) -> dict[str, Callable[[], object]]:
    """What a parameter or a field of each name is given."""
    things: dict[str, Callable[[], object]] = {
        "sandboxID": lambda: sandbox_for(operation, luck),
        "sandbox_ids": running,
        "id": running,
        "templateID": spare_tag if operation == "deleteTemplate" else snapshot,
        "snapshotID": snapshot,
        "target": snapshot,
        "hash": upload,
        "keyID": new_key,
        "team": spare_team,
        "nodeID": lambda: call("GET", f"/sandboxes/{running()}")["clientID"],
    }
    if operation == "removeTags":
        things["name"] = snapshot
    if operation in {"listImages", "deleteImage"}:
        things["image"] = listed_image
    elif BOOTS:
        things["image"] = things["fromImage"] = lambda: REGISTRY + "/app"
        things["fromTemplate"] = snapshot
    if operation == "exportSnapshot":  # to a registry that is there, and to one that is not
        things["image"] = lambda: (REGISTRY if successes[operation] else "127.0.0.1:1") + "/out"
    return things


def fed(fields: Any, things: dict[str, Callable[[], object]]) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {k: things[k]() if k in things and isinstance(v, str) else v for k, v in fields.items()}


def confined(value: Any, name: str = "") -> Any:
    """A copy of a body that names no host but the test's registry."""
    if isinstance(value, dict):
        return {k: confined(v, str(k).casefold()) for k, v in value.items()}
    if isinstance(value, list):
        return [confined(v) for v in value]
    if isinstance(value, str) and value and name in IMAGE_FIELDS:
        return f"{REGISTRY}/{value}"
    if isinstance(value, str) and name == "awsregion":  # a valid one names a host of Amazon's
        return value + "!"
    return value


def needs_boot(operation: str, body: Any) -> bool:
    fields = body if isinstance(body, dict) else {}
    names = {*fields, *(fields["metadata"] if isinstance(fields.get("metadata"), dict) else ())}
    reshaped = operation in CREATES and bool(names & BOOT_FIELDS)
    return reshaped or fields.get("memory") is False or operation == "exportSnapshot"


def operation_of(case: Any) -> str:
    own = case.method.upper() == case.operation.method.upper()
    return str(case.operation.definition.raw["operationId"]) if own else "otherMethod"


@schemathesis.hook
def before_call(ctx: Any, case: Any, kwargs: dict[str, Any]) -> None:
    operation = operation_of(case)
    key = OPERATOR_KEY if "node" in (case.operation.tags or ()) else TEAM_KEY
    case.headers = {**(case.headers or {}), "X-API-Key": key}
    luck = zlib.crc32(repr((case.path_parameters, case.query, case.body)).encode()) >> 8
    case.body = confined(case.body)
    once = case.headers.get("Idempotency-Key")
    if isinstance(once, str) and 0 < len(once) < 200 and luck % 7:  # a repeat reaches no handler
        case.headers["Idempotency-Key"] = f"{operation}{luck}{once}"
    spent = operation in HEAVY and successes[operation] >= BUDGET
    if spent or needs_boot(operation, case.body) and not BOOTS:
        return
    if successes[operation] and luck % 7 == 0:  # some go as they were drawn
        return
    things = real_things(operation, luck)
    if "buildID" in (case.path_parameters or {}):
        case.path_parameters = dict(new_build() if operation == "startBuild" else failed_build())
    else:
        case.path_parameters = fed(case.path_parameters, things)
    case.query, case.body = fed(case.query, things), fed(case.body, things)


@schemathesis.hook
def after_call(ctx: Any, case: Any, response: Any) -> None:
    operation, status = operation_of(case), response.status_code
    with open(os.environ["FUZZ_TALLY"], "a") as tally:
        print(operation, status, file=tally)
    if status < 300 or status == 424:
        successes[operation] += 1
    if status == 201 and operation in CREATES:
        reply = json.loads(response.content)
        for made in [c.get("sandbox") for c in reply] if operation == "fork" else [reply]:
            if made:  # a repeated Idempotency-Key gives one that has gone
                path = f"/sandboxes/{made['sandboxID']}"
                session.delete(URL + path, headers={"X-API-Key": TEAM_KEY})
