"""A fork clones the random generators of running processes. This shows it, and two remedies."""

import scenario
from e2b import Sandbox

SERVER = """
import os, random
from http.server import BaseHTTPRequestHandler, HTTPServer

calls = {"/random": random.random, "/system": random.SystemRandom().random, "/seed": random.seed}

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(calls[self.path]()).encode())

server = HTTPServer(("127.0.0.1", 7000), Handler)
if os.fork() == 0:  # the command that started it returns once it listens
    os.setsid()
    server.serve_forever()
"""

scenario.require_server()
with Sandbox.create() as source:
    source.files.write("server.py", SERVER)
    source.commands.run("python server.py >/dev/null 2>&1")
    first, second = scenario.fork(source, 2, timeout=300)


def compare(what: str, command: str) -> None:
    a, b = (child.commands.run(command).stdout.strip() for child in (first, second))
    print(f"{what}: {'the same' if a == b else 'different'} ({a}, {b})")


with first, second:
    compare("a running process", "curl -fs localhost:7000/random")
    compare("its SystemRandom", "curl -fs localhost:7000/system")
    for child in (first, second):
        child.commands.run("curl -fs localhost:7000/seed")
    compare("after random.seed()", "curl -fs localhost:7000/random")
    compare("a new process", "python -c 'import random; print(random.random())'")
