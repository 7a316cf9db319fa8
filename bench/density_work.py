"""A guest's work in the density benchmark: `test`, `keep USED_MIB KEPT_MIB` or `verify`."""

import os
import socket
import sys

SOCKET = "\0density"


def test():
    """Run unit tests that use a database, files and the parsers of the standard library."""
    import json
    import re
    import sqlite3
    import unittest

    class Programs(unittest.TestCase):
        def test_database(self):
            db = sqlite3.connect("squares.db")
            self.addCleanup(os.remove, "squares.db")
            self.addCleanup(db.close)
            db.execute("create table squares (n, square)")
            db.executemany("insert into squares values (?, ?)", ((n, n * n) for n in range(1000)))
            db.commit()
            self.assertEqual(db.execute("select sum(square) from squares").fetchone(), (332833500,))

        def test_json(self):
            value = {"rows": [{"n": n, "half": n / 2, "name": f"é{n}"} for n in range(200)]}
            with open("rows.json", "w") as file:
                json.dump(value, file)
            with open("rows.json") as file:
                self.assertEqual(json.load(file), value)

        def test_search(self):
            with open(json.__file__) as file:
                self.assertIn("loads", re.findall(r"^def (\w+)", file.read(), re.MULTILINE))

        def test_compile(self):
            scope = {}
            source = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)"
            exec(compile(source, "fib", "exec"), scope)
            self.assertEqual(scope["fib"](15), 610)

    suite = unittest.defaultTestLoader.loadTestsFromTestCase(Programs)
    result = unittest.TextTestRunner().run(suite)
    sys.exit(not result.wasSuccessful())


def keep(used_mib, kept_mib):
    """Use memory and free it, and leave a process that holds random data and gives its digest."""
    import hashlib

    listener = socket.create_server(SOCKET, family=socket.AF_UNIX)
    said, say = os.pipe()
    if os.fork():
        os.close(say)
        print(os.read(said, 64).decode())
        return
    os.setsid()
    for stream in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    used = os.urandom(1 << 20) * used_mib
    kept = os.urandom(kept_mib << 20)
    del used
    os.write(say, hashlib.sha256(kept).hexdigest().encode())
    while True:
        with listener.accept()[0] as asker:
            asker.sendall(hashlib.sha256(kept).hexdigest().encode())


def verify():
    with socket.socket(socket.AF_UNIX) as keeper:
        keeper.connect(SOCKET)
        print(keeper.recv(64).decode())


{"test": test, "keep": keep, "verify": verify}[sys.argv[1]](*map(int, sys.argv[2:]))
