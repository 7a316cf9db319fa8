"""Builds templates on the image in argv[1], whose registry wants the login in argv[2:4]."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from e2b import (
    BuildException,
    NotFoundException,
    Sandbox,
    SandboxException,
    Template,
    wait_for_file,
)

image, username, password = sys.argv[1:4]
context = Path(tempfile.mkdtemp())
(context / "src/sub").mkdir(parents=True)
(context / "src/sub/naïve file.txt").write_bytes(b"copied\r\n")


def build(template, name, **options):
    lines = []
    info = Template.build(
        template, name, on_build_logs=lambda entry: lines.append(entry.message), **options, **shape
    )
    return info, lines


def run(name, command):
    with Sandbox.create(name, request_timeout=600) as sandbox:
        return sandbox.commands.run(command, timeout=600).stdout.strip()


def failure(action):
    try:
        action()
    except (BuildException, NotFoundException, SandboxException) as error:
        return str(error)
    raise AssertionError("it did not fail")


with Sandbox.create(request_timeout=600) as usual:
    info = usual.get_info()
    shape = {"cpu_count": info.cpu_count, "memory_mb": info.memory_mb}


def app():
    return (
        Template(file_context_path=context)
        .from_image(image, username=username, password=password)
        .set_envs({"WHERE": "$HOME/app", "TEXT": r"it's C:\dir $(date) \$5"})
        .set_user("builder")
        .set_workdir("/srv/app")
        .copy("src", ".")
        .run_cmd("echo said; cat /proc/sys/kernel/random/uuid >stamp")
        .set_start_cmd("echo $$ >/tmp/pid; exec sleep 86400", wait_for_file("/tmp/pid"))
    )


# Builds of one name at once all end well, under one id, and share each step.
with ThreadPoolExecutor() as pool:
    (first, first_log), (second, second_log) = pool.map(lambda _: build(app(), "app"), range(2))
assert first.template_id == second.template_id and first.build_id != second.build_id
assert (first_log + second_log).count("said") == 1, first_log + second_log
report = """echo "$USER $PWD $WHERE $TEXT"; cat sub/*; stat -c %U sub
kill -0 $(cat /tmp/pid) && cat stamp"""
*facts, stamp = run(f"app:{first.build_id}", report).split("\n")
assert facts == [
    r"builder /srv/app /home/user/app it's C:\dir $(date) $5",
    "copied\r",
    "builder",
], facts
assert run(f"app:{second.build_id}", "cat stamp") == stamp

# A template built on it has its files, its defaults and its start command.
child, _ = build(
    Template().from_template("app").run_cmd("id -un >who; rm /tmp/pid", user="root"),
    "child:v1",
    tags=["new"],
)
assert (
    run("child:new", "cat who stamp; kill -0 $(cat /tmp/pid) && echo $USER")
    == f"root\n{stamp}\nbuilder"
)
assert Template.assign_tags("child:v1", ["stable"]).build_id == child.build_id
Template.remove_tags("child", ["new"])
assert sorted(tag.tag for tag in Template.get_tags("child")) == ["stable", "v1"]
assert "does not exist" in failure(lambda: Sandbox.create("child:new"))

# A failed build says which command failed, and changes no name.
for name in ("broken", "app"):
    assert "exit status 7" in failure(
        lambda name=name: build(Template().from_template("app").run_cmd("exit 7"), name)
    )
assert Template.exists("app") and not Template.exists("broken")
assert "not found" in failure(lambda: Sandbox.create("broken"))

if "full" in sys.argv:
    _, log = build(app(), "app")
    assert (
        sum(line.startswith("CACHED") for line in log) == 4 and run("app", "cat stamp") == stamp
    ), log
    (context / "src/sub/more").write_text("")
    _, log = build(app(), "app")
    assert (
        sum(line.startswith("CACHED") for line in log) == 2 and run("app", "cat stamp") != stamp
    ), log
    _, log = build(app(), "app", skip_cache=True)
    assert not any(line.startswith("CACHED") for line in log), log
    stranger = Template().from_template("base").run_cmd("true", user="nosuch")
    assert "invalid username: 'nosuch'" in failure(lambda: build(stranger, "stranger"))
    dying = Template().from_template("base").set_start_cmd("exit 9", "false")
    assert "start command failed: exit status 9" in failure(lambda: build(dying, "dying"))

assert Sandbox.delete_snapshot("app") and not Template.exists("app")
assert run("child:stable", "cat stamp") == stamp
