"""The code interpreter, through its SDK. With "guest", also what only a real sandbox shows."""

import asyncio
import base64
import contextlib
import json
import os
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import e2b
from e2b_code_interpreter import AsyncSandbox, Sandbox

TEXT = "a 'b' \"é\" $(id) `id` \\n\n😀"
DRAW = "import random, numpy; print(random.random(), numpy.random.rand())"


@contextlib.contextmanager
def raises(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def equal(got, want):
    assert got == want, f"got {got!r}, want {want!r}"


def create():
    return Sandbox.create(timeout=3600, request_timeout=600, envs={"TEXT": TEXT, "not-a-name": "x"})


def run(code, on=None, **options):
    execution = (on or sandbox).run_code(code, **options)
    assert not execution.error, execution.error
    return execution


def out(code, **options):
    return "".join(run(code, **options).logs.stdout)


def bash(code, **options):
    return out(code, language="bash", **options)


def fails(code, name, value="", **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error and execution.error.name == name, execution
    assert value in execution.error.value, execution.error
    return execution


def when_started(code, act, **options):
    return sandbox.run_code(code, on_stdout=lambda _: act(), **options)


def hang_up():
    raise EOFError


def state_and_errors():
    first = run("import sys; 'pandas' in sys.modules")
    equal((first.text, first.execution_count), ("True", 1))
    run("x = 20")
    error = fails("x += 1\n1 / 0", "ZeroDivisionError", "by zero", envs={"A": "b"}).error
    assert "line 2" in error.traceback and "\x1b" not in error.traceback, error
    fails("def (", "SyntaxError")
    fails("%nothing", "UsageError")
    fails("input()", "StdinNotImplementedError")
    fails("exit(3); x = 0", "SystemExit", "3")
    last = run("\ufeffimport asyncio, os, time\r\nawait asyncio.sleep(0)\r\nx * 2")
    equal((last.text, last.execution_count), ("42", 8))
    equal(run("").results, [])
    fails("raise ValueError('a' + chr(0xD800))", "ValueError", "a?")


def output():
    logs = run("print('é'); print('no', file=sys.stderr)").logs
    equal((logs.stdout, logs.stderr), (["é\n"], ["no\n"]))
    equal(out("os.write(1, 'é😀'.encode() * 50000 + b'\\xff');"), "é😀" * 50000 + "\ufffd")
    equal(out("import subprocess; subprocess.run(['echo', 'hi'], stdout=sys.stdout);"), "hi\n")
    equal(out("!pwd").strip(), home)
    count = 30 if guest else 3000  # more than ZeroMQ queues by default
    equal(len(run(f"for i in range({count}): display(i)").results), count)


def formats():
    equal(run(repr(TEXT)).text, TEXT)
    result = run("{'a': [1, float('nan'), 'b'], 2: None}").results[0]
    equal((result.json, result.is_main_result), ({"a": [1, None, "b"], "2": None}, True))
    equal(run("loop = []; loop.append(loop); loop").results[0].formats(), ["text"])
    mimes = {
        "html": "text/html",
        "markdown": "text/markdown",
        "latex": "text/latex",
        "svg": "image/svg+xml",
        "jpeg": "image/jpeg",
        "pdf": "application/pdf",
        "javascript": "application/javascript",
    }
    bundle = {mime: name for name, mime in mimes.items()} | {"a/b": "c"}
    [result] = run(f"display({bundle}, raw=True)").results
    equal([getattr(result, name) for name in mimes], list(mimes))
    equal((result.extra, result.is_main_result), ({"a/b": "c"}, False))
    [frame] = run("""
        import pandas as pd
        pd.DataFrame({"n": [1.5, None], "at": pd.to_datetime(["2024-01-02", None]), 3: [1, 2]})
    """).results
    equal(frame.data, {"n": [1.5, None], "at": ["2024-01-02T00:00:00", None], "3": [1, 2]})
    assert "<table" in frame.html


def pictures():
    results = run("""
        import matplotlib.pyplot as plt, PIL.Image
        image = PIL.Image.new("RGB", (2, 2))
        image.show()
        image.save("picture.png")
        plt.plot([1, 2]);
    """).results
    equal([base64.b64decode(r.png, validate=True)[:4] for r in results], [b"\x89PNG"] * 3)
    equal(results[2].chart.elements[0].points, [(0, 1), (1, 2)])


def charts():
    [result] = run("""
        import datetime
        figure, (a, b, c, d, e, f, g) = plt.subplots(7)
        figure.suptitle("All")
        a.plot([datetime.date(2024, 1, 2), datetime.date(2024, 1, 9)], [1, 10], label="up")
        a.axhline(3)
        a.set(title="Line", yscale="log", ylabel="Speed (m/s)")
        b.scatter([1, 2], ["p", "q"])
        c.barh(["p", "q"], [3, -4], label="sold")
        d.pie([3, 1], labels=["most", "rest"])
        e.boxplot([[1, 2, 3, 4, 50], [5, 6, 7]], showmeans=True)
        f.boxplot([[1, 2, 3]], patch_artist=True)
        plt.show()
    """).results
    equal(result.chart.title, "All")
    kinds = "line scatter bar pie box_and_whisker box_and_whisker unknown"
    equal([chart.type for chart in result.chart.elements], kinds.split())
    line, scatter, bar, pie, boxes, _, _ = result.chart.elements
    equal((line.title, line.x_scale, line.y_scale, line.y_unit), ("Line", "datetime", "log", "m/s"))
    equal(
        [(e.label, e.points[1]) for e in line.elements], [("up", ("2024-01-09T00:00:00+00:00", 10))]
    )
    equal((scatter.y_scale, scatter.elements[0].points), ("categorical", [(1, "p"), (2, "q")]))
    equal(
        [(e.label, e.group, e.value) for e in bar.elements], [("p", "sold", 3), ("q", "sold", -4)]
    )
    equal([(e.label, e.angle) for e in pie.elements], [("most", 270), ("rest", 90)])
    equal(
        [list(vars(e).values()) for e in boxes.elements],
        [["1", 1, 2, 3, 4, 4, [50]], ["2", 5, 5.5, 6, 6.5, 7, []]],
    )


def shell():
    equal(bash("pwd; cd /; n=1; f() { echo $((n + 1)); }; PS1=x; cat"), home + "\n")
    equal(bash("pwd\r\nf\r\ncat <<END\r\n\ta!b\r\nEND"), "/\n2\n\ta!b\n")
    logs = fails("echo a; echo b >&2; (exit 7)", "ExitStatus", "7", language="bash").logs
    equal((logs.stdout, logs.stderr), (["a\n"], ["b\n"]))
    assert "unexpected" in "".join(fails("echo 'a", "ExitStatus", language="bash").logs.stderr)
    equal(bash("sleep 600 & echo $n"), "1\n")
    fails("exit 5", "ExitStatus", "5", language="bash")
    equal(bash('echo "$n"; pwd; printenv TEXT'), f"\n{home}\n{TEXT}\n")
    equal(run("%%bash\necho magic", envs={"A": "b"}).logs.stdout, ["magic\n"])


def variables():
    for language, code in (
        ("python", "print(os.getenv('TEXT'), os.getenv('ONCE', '-'))"),
        ("bash", 'true; echo "$(printenv TEXT)" "${ONCE--}"'),
    ):
        equal(out(code, language=language, envs={"TEXT": "new", "ONCE": TEXT}), f"new {TEXT}\n")
        equal(out(code, language=language), f"{TEXT} -\n")
    run("os.environ['TEXT'] = 'mine'")
    equal(run("os.environ['TEXT']").text, "mine")


def interrupts():
    for language, code, after in (
        (
            "python",
            "y = 1; print(flush=True); time.sleep(3000); y = 2",
            "print(y, 'Z' in os.environ)",
        ),
        ("bash", "y=1; echo; sleep 3000; y=2", "echo $y ${Z-False}"),
        ("bash", "y=1; echo; while :; do :; done; y=2", "echo $y ${Z-False}"),
    ):
        with raises(EOFError):
            when_started(code, hang_up, language=language, envs={"Z": "z"})
        equal(out(after, language=language), "1 False\n")
    with raises(e2b.TimeoutException):
        run("time.sleep(3000)", timeout=7)  # longer than the wait between keepalives
    equal(run("x").text, "21")


def contexts():
    other = sandbox.create_code_context(cwd="/usr")
    equal(vars(sandbox.list_code_contexts()[-1]), vars(other))
    fails("x", "NameError", context=other)
    equal(run("import os; os.getcwd() + os.environ['TEXT']", context=other).text, "/usr" + TEXT)

    # Each end of a pipe waits for the other, so the contexts must run at once.
    run("os.mkfifo('pipe')")
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(run, "open('pipe').read()")
        run(f"open('{home}/pipe', 'w').write('met')", context=other)
        equal(reader.result().text, "met")
        turns = pool.map(lambda i: out(f"print({i}); time.sleep(0.1); print({i})"), range(3))
        equal(list(turns), ["0\n0\n", "1\n1\n", "2\n2\n"])

    fails("os.kill(os.getpid(), 9)", "DeadKernelError", "killed", context=other)
    fails("os", "NameError", context=other)
    pid = run("import os; os.getpid()", context=other).text
    bash(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.1; done")
    fails("1", "DeadKernelError", "before this code could run", context=other)
    sleep = "import time; print(flush=True); time.sleep(3000)"
    ended = when_started(sleep, lambda: sandbox.restart_code_context(other), context=other)
    equal(ended.error.name, "ContextRestarted")
    equal(fails("time.time", "NameError", context=other).execution_count, 1)
    ended = when_started(sleep, lambda: sandbox.remove_code_context(other), context=other)
    equal(ended.error.name, "ContextRemoved")
    equal([c.language for c in sandbox.list_code_contexts()], ["python", "bash"])
    with raises(e2b.NotFoundException, other.id):
        run("1", context=other)


def post(body, token):
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
    request = urllib.request.Request(
        os.environ["E2B_SANDBOX_URL"] + "/execute", body, headers | {"X-Access-Token": token}
    )
    try:
        return 200, urllib.request.urlopen(request).read().decode("ascii")
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def refusals():
    with raises(e2b.SandboxException, "'r' is not supported: use python or bash"):
        run("1", language="r")
    with raises(e2b.SandboxException, "'/absent' is not a directory"):
        sandbox.create_code_context(cwd="/absent")
    with raises(e2b.SandboxException, "invalid environment variable 'a=b'"):
        run("1", envs={"a=b": "c"})
    for token in "", "wrong":
        equal(post(b'{"code": "x = 0"}', token), (401, "missing or invalid access token"))
    for body, text in {
        b"{": "not JSON",
        b"[]": "not a JSON object",
        b"{}": "code is missing",
        b'{"code": 1}': "code is not a string",
        b'{"code": "\\ud800"}': "not valid Unicode",
        b'{"code": "", "language": "bash", "context_id": "a"}': "not both",
    }.items():
        status, said = post(body, sandbox._envd_access_token)
        assert status == 400 and text in said, (body, status, said)
    _, said = post(b'{"code": "str(x) + chr(233)"}', sandbox._envd_access_token)
    assert any(json.loads(line).get("text") == "21é" for line in said.splitlines()), said


def randomness():
    """With no guest, a new sandbox is the same processes under a new identity, as a fork is."""
    seed = "import random, numpy; random.seed(1); numpy.random.seed(1)"
    run(seed)
    seeded = out(DRAW).split() + [bash("RANDOM=1; echo $RANDOM $RANDOM $RANDOM")]
    run(seed)
    equal(out(DRAW).split(), seeded[:2])
    run(seed)
    bash("RANDOM=1")
    draws = [seeded]
    for copy in sandbox.fork(count=2) if guest else [create()]:
        equal(run("x, os.environ['E2B_SANDBOX_ID']", on=copy).text, repr((21, copy.sandbox_id)))
        draws.append(out(DRAW, on=copy).split() + [bash("echo $RANDOM $RANDOM $RANDOM", on=copy)])
        copy.kill()
    for values in zip(*draws, strict=True):
        equal(len(set(values)), len(draws))


def fresh_sandboxes():
    copies = [create(), create()]
    first, second = (out(DRAW, on=copy).split() for copy in copies)
    assert not set(first) & set(second), first
    for copy in copies:
        copy.kill()


def pause():
    sandbox.pause()
    sandbox.connect()
    equal(run("x").text, "21")


def server_death():
    server = run("os.getppid()").text
    sandbox.commands.run(
        f"kill -9 {server}; sleep 1; until curl -fs localhost:49999/health; do sleep 1; done",
        user="root",
        timeout=600,
    )
    fails("x", "NameError")


def private_and_async():
    async def main():
        private = await AsyncSandbox.create(network={"allow_public_traffic": False})
        equal((await private.run_code("1 + 1")).text, "2")
        equal(len(await private.list_code_contexts()), 1)
        await private.kill()

    asyncio.run(main())


guest = "guest" in sys.argv
sandbox = create()
home = sandbox.list_code_contexts()[0].cwd
cases = [state_and_errors, output, formats, pictures, charts, shell, variables, interrupts]
cases += [contexts, refusals, randomness]
if guest:
    equal(home, "/home/user")
    cases += [fresh_sandboxes, private_and_async, pause, server_death]
for case in cases:
    print(case.__name__, flush=True)
    case()
sandbox.kill()
