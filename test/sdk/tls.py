"""Uses a server known only by its API's URL. The argument is a sandbox that serves port 8080."""

import os
import sys
import urllib.request

from e2b import Sandbox

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
domain = os.environ["E2B_API_URL"].removeprefix("https://api.")

sandbox = Sandbox.create(timeout=1800)
assert sandbox.sandbox_domain == domain, sandbox.sandbox_domain
data = os.urandom(1 << 20)
sandbox.files.write("data", data)
assert sandbox.commands.run("cp data copy; wc -c <copy").stdout == "1048576\n"
assert sandbox.files.read("copy", format="bytes") == data

url = sandbox.upload_url("a b.txt")
assert url.startswith(f"https://49983-{sandbox.sandbox_id}.{domain}/"), url
fetch(urllib.request.Request(url, b"signed", {"Content-Type": "application/octet-stream"}))
assert fetch(sandbox.download_url("a b.txt")).read() == b"signed"
assert sandbox.kill() and not sandbox.is_running()

host = Sandbox.connect(sys.argv[1]).get_host(8080)
seen = fetch(f"https://{host}/page").read().decode()
assert f"\nhost: {host}\n" in seen, seen
