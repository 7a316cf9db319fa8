"""Reads a sandbox's metrics, repeats a create, and asks for what aenv lacks."""

import sys
from datetime import UTC, datetime, timedelta
from functools import partial

from e2b import Sandbox, Secret, Volume

sandbox_id = sys.argv[1]
sample = Sandbox.get_metrics(sandbox_id)[-1]
assert 0 < sample.mem_used < sample.mem_total, sample
assert 0 < sample.disk_used < sample.disk_total, sample
assert Sandbox.get_metrics(sandbox_id, start=sample.timestamp, end=sample.timestamp) == [sample]
assert Sandbox.get_metrics(sandbox_id, end=datetime.now(UTC) - timedelta(hours=1)) == []

first, again = (Sandbox.create(idempotency_key="python") for _ in range(2))
assert first.sandbox_id == again.sandbox_id
assert first.kill()

token = Secret.iam_token(audience="test", token_type="JWT-SVID")
proxy = {"egress_proxy": {"address": "127.0.0.1:1080"}}
for feature, call in [
    ("volumes", partial(Volume.create, "data")),
    ("volumes", partial(Volume.connect, "data")),
    ("volumes", partial(Volume.destroy, "data")),
    ("volumes", Volume.list),
    ("volumeMounts", partial(Sandbox.create, volume_mounts={"/data": "data"})),
    ("secrets", partial(Secret.create, "name", "value")),
    ("secrets", partial(Secret.exists, "name")),
    ("secrets", partial(Secret.destroy, "name")),
    ("secrets", Secret.list().next_items),
    ("iam", partial(Sandbox.create, iam={"tokens": {"test": token}})),
    ("mcp", partial(Sandbox.create, mcp={})),
    ("mcp", partial(Sandbox.create, "base", mcp={"duckduckgo": {}})),
    ("network.egressProxy", partial(Sandbox.create, network=proxy)),
    ("network.egressProxy", partial(Sandbox.update_network, sandbox_id, proxy)),
]:
    try:
        said = f"success: {call()}"
    except Exception as error:
        said = str(error)
    assert f"aenv does not support {feature}" in said, (call, said)
