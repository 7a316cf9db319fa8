"""Sets, changes and removes a paused sandbox's retention."""

from datetime import UTC, datetime, timedelta

from e2b import Sandbox

sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 7200})
info = sandbox.get_info()
assert (info.lifecycle["paused_retention"], info.paused_expires_at) == (7200, None), info

sandbox.pause()
info = sandbox.get_info()
assert info.paused_expires_at == info.end_at + timedelta(hours=2), info

before = datetime.now(UTC)
sandbox.set_paused_retention(3600)
counted_from = sandbox.get_info().paused_expires_at - timedelta(hours=1)
assert before <= counted_from <= datetime.now(UTC), counted_from

sandbox.set_paused_retention(None)
info = sandbox.get_info()
assert (info.lifecycle["paused_retention"], info.paused_expires_at) == (None, None), info
assert sandbox.kill()
