"""Serves until it is told to stop."""

import argparse
import asyncio
import signal

from .contexts import Contexts
from .routes import application

PORT = 49999


async def serve(home: str) -> None:
    serving = asyncio.current_task()
    assert serving is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    contexts = Contexts(home)
    try:
        await contexts.default("python", warm=True).ready()
        application(contexts).listen(PORT)  # only now, so that any answer means ready
        await asyncio.Future()
    except asyncio.CancelledError:
        pass
    finally:
        await contexts.close()


parser = argparse.ArgumentParser(prog="aenv_interpreter")
parser.add_argument("--home", default="/home/user", help="where contexts start")
asyncio.run(serve(parser.parse_args().home))
