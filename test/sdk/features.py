"""One real case of each thing that the SDK asks of a guest and of the API."""

import contextlib
import os
import time
import urllib.error
import urllib.request

import e2b
from e2b import Sandbox


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def run(command, **options):
    return sandbox.commands.run(command, **options).stdout


def base_template():
    assert run("whoami; pwd; sudo whoami") == "user\n/home/user\nroot\n"
    assert run("whoami", user="root") == "root\n"
    run("for p in bash python python3 git curl ss pgrep; do type $p || exit; done")
    assert run("tput -T xterm-256color colors; locale charmap") == "256\nUTF-8\n"
    assert run("printenv TEXT") == text + "\n"
    run("sudo /dev/.aenv/tools/bin/modprobe overlay && grep overlay /proc/filesystems")


def processes():
    with raises(e2b.CommandExitException, "oops"):
        run("echo oops >&2; exit 3")
    with raises(e2b.TimeoutException):
        run("sleep 600", timeout=2)
    sleeper = sandbox.commands.run("sleep 600", background=True)
    assert sleeper.pid in [p.pid for p in sandbox.commands.list()]
    assert sleeper.kill()
    with raises(e2b.CommandExitException):
        sleeper.wait()


def terminal():
    pty = sandbox.pty.create(e2b.PtySize(rows=24, cols=80))
    sandbox.pty.resize(pty.pid, e2b.PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(pty.pid, b"stty size; exit\n")
    seen = []
    pty.wait(on_pty=seen.append)
    assert b"30 100" in b"".join(seen), seen


def files():
    data = os.urandom(3 << 20)
    sandbox.files.write("a dir/é.bin", data)
    assert sandbox.files.read("a dir/é.bin", format="bytes") == data
    assert [(e.name, e.owner) for e in sandbox.files.list("a dir")] == [("é.bin", "user")]
    watch = sandbox.files.watch_dir("a dir")
    sandbox.files.remove("a dir/é.bin")
    events, deadline = [], time.time() + 60
    while not events and time.time() < deadline:
        events = watch.get_new_events()
    assert [(e.name, e.type) for e in events] == [("é.bin", e2b.FilesystemEventType.REMOVE)]
    with raises(e2b.NotFoundException):
        sandbox.files.read("a dir/é.bin")


def signed_urls():
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    binary = {"Content-Type": "application/octet-stream"}
    fetch(urllib.request.Request(sandbox.upload_url("a b.txt"), b"signed", binary))
    assert fetch(sandbox.download_url("a b.txt")).read() == b"signed"
    with raises(urllib.error.HTTPError, "401"):
        fetch(sandbox.download_url("a b.txt").replace("txt", "md"))
    with raises(urllib.error.HTTPError, "401"):
        fetch(sandbox.download_url("a b.txt", use_signature_expiration=-60))


def listing():
    def ids(**query):
        found = Sandbox.list(e2b.SandboxQuery(**query)).next_items()
        return [s.sandbox_id for s in found]

    assert sandbox.get_info().metadata == {text: text}
    assert ids(metadata={text: text}) == [sandbox.sandbox_id]
    assert ids(metadata={text: "other"}) == []
    assert ids(state=[e2b.SandboxState.PAUSED]) == []


def named_snapshots():
    snapshot = sandbox.create_snapshot(name="Best-Try")
    assert snapshot.snapshot_id == "default/best-try:default", snapshot
    assert sandbox.list_snapshots().next_items() == [snapshot]
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)


def refusals():
    with raises(e2b.AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)
    with raises(e2b.SandboxException, "nosuch"):
        Sandbox.create("nosuch")
    with raises(e2b.SandboxException, "invalid denied CIDR"):
        Sandbox.create(network={"deny_out": ["site.test"]})


def endings():
    assert sandbox.pause() and not sandbox.pause()
    assert not sandbox.is_running()
    assert sandbox.connect().is_running()
    stream = sandbox.commands.run("sleep 600", background=True)
    assert sandbox.kill() and not sandbox.kill()
    with raises(e2b.TimeoutException, "was killed"):
        stream.wait()
    with raises(e2b.NotFoundException):
        sandbox.get_info()


text = "a b&c=d%20+ \"é\" $(id) `id` <\\>"
sandbox = Sandbox.create(timeout=1800, metadata={text: text}, envs={"TEXT": text})
for case in (
    base_template,
    processes,
    terminal,
    files,
    signed_urls,
    listing,
    named_snapshots,
    refusals,
    endings,
):
    case()
    print("ok", case.__name__, flush=True)
