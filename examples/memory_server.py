"""Runs inside a sandbox, and keeps a list of words in memory and nowhere else.

GET /word adds a word. Every reply is the whole list.
"""

import os
from http.server import BaseHTTPRequestHandler, HTTPServer

words = [os.urandom(8).hex()]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if word := self.path.strip("/"):
            words.append(word)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(words).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


server = HTTPServer(("127.0.0.1", 7000), Handler)
if os.fork() == 0:  # the command that started it returns once it listens
    os.setsid()
    server.serve_forever()
