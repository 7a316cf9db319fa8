"""IPython's kernel, with the sandbox's variables and the SDKs' formats."""

import contextlib
import io
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

from .inside import App, Sandbox

# isort: split
from ipykernel.ipkernel import IPythonKernel

from . import formats


class PythonKernel(IPythonKernel):
    sandbox = Sandbox()

    async def do_execute(self, *args: Any, **kwargs: Any) -> Any:
        changes = self.sandbox.changes(self.get_parent("shell"))
        os.environ.update(changes.lasting)
        if changes.reseed:
            reseed()
        try:
            with variables(changes.own):
                return await super().do_execute(*args, **kwargs)
        finally:
            App.instance().drain()


def reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


@contextlib.contextmanager
def variables(own: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in own if name in os.environ}
    try:
        os.environ.update(own)
        yield
    finally:
        for name in own:
            os.environ.pop(name, None)
        os.environ.update(before)


def warm_up() -> None:
    """Loads the large libraries into the snapshot, whose pages all sandboxes share."""
    import matplotlib.pyplot as plt
    import numpy.random
    import pandas  # type: ignore[import-untyped]

    pandas.DataFrame(numpy.random.rand(2, 2)).plot().figure.savefig(io.BytesIO())
    plt.close("all")


def main() -> None:
    app = App.instance()
    warm = app.prepare(PythonKernel)
    shell = app.kernel.shell
    formats.install(shell)
    # IPython's own would end the kernel, and lose the context's state.
    shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
    if warm:
        with contextlib.suppress(Exception):  # the user may have removed or broken a library
            warm_up()
    if "" not in sys.path:
        sys.path.insert(0, "")
    app.start()


if __name__ == "__main__":
    main()
