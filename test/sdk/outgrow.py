"""Runs a command that takes more memory than the node has, and prints what the SDK then says."""

import sys

from e2b import Sandbox, SandboxException

sandbox = Sandbox.connect(sys.argv[1])
for name, call in [
    ("during", lambda: sandbox.commands.run(sys.argv[2], timeout=0)),
    ("after", lambda: sandbox.commands.run("true")),
    ("info", sandbox.get_info),
]:
    try:
        call()
    except SandboxException as error:
        print(f"{name}: {error}")
    else:
        sys.exit(f"{name}: there was no error")
