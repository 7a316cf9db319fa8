"""Keeps a token in each slot of its own memory and of a file on the disk, past the guest's cache.

GET /SERIAL/SLOT/TOKEN writes one, unless a later write has come first. Each reply lists them all.
"""

import mmap
import os
import socket

SLOTS, SIZE, WIDTH = 8, 64 << 10, 8

memory = mmap.mmap(-1, SLOTS * SIZE, mmap.MAP_PRIVATE)
scratch = mmap.mmap(-1, SLOTS * SIZE, mmap.MAP_PRIVATE)
disk = os.open("kept", os.O_RDWR | os.O_CREAT | os.O_DIRECT)


def write(slot, token):
    at = slot * SIZE
    memory[at : at + SIZE] = token * (SIZE // WIDTH)
    assert os.pwrite(disk, memoryview(memory)[at : at + SIZE], at) == SIZE


def tokens(data):
    for at in range(0, SLOTS * SIZE, SIZE):
        token = data[at : at + WIDTH]
        yield token if data[at : at + SIZE] == token * (SIZE // WIDTH) else b"torn"


for slot in range(SLOTS):
    write(slot, b"0" * WIDTH)
listener = socket.create_server(("", 8000))
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)

latest = 0
while True:
    client, _ = listener.accept()
    try:
        # A client may have stayed behind with the guest that this one is a copy of.
        client.settimeout(5)
        _, serial, slot, token = client.recv(4096).split()[1].split(b"/")
        if int(serial) > latest:
            latest = int(serial)
            write(int(slot), token)
        assert os.preadv(disk, [scratch], 0) == len(scratch)
        body = b" ".join([*tokens(memory), *tokens(scratch)])
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
        client.sendall(head + body)
    except (ConnectionError, TimeoutError, IndexError):
        pass
    client.close()
