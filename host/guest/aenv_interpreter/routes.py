"""The HTTP API. The SDKs show the plain text of a refusal to their users."""

import asyncio
import json
import os
from typing import Any

from tornado import httpclient, web

from .contexts import Context, Contexts
from .events import Event
from .kernel import LANGUAGES, Execution, KernelGone

ENVD_ENVS = "http://127.0.0.1:49983/envs"
TOKEN = "X-Access-Token"
# A write is also what finds a client that a pause or a fork left behind.
KEEPALIVE_SECONDS = 5


class Refusal(web.HTTPError):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(status)
        self.text = text


class Handler(web.RequestHandler):
    def initialize(self, contexts: Contexts) -> None:
        self.contexts = contexts

    def set_default_headers(self) -> None:
        for what in "Origin", "Methods", "Headers":  # as envd does, for SDKs in browsers
            self.set_header(f"Access-Control-Allow-{what}", "*")

    def options(self, *_: str) -> None:
        self.set_status(204)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs["exc_info"][1]
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(getattr(error, "text", str(error)).encode(errors="backslashreplace"))

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.finish(json.dumps(value))

    def fields(self, **kinds: type) -> dict[str, Any]:
        """Returns those of the body's fields that are named and not null."""
        try:
            body = json.loads(self.request.body or "{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "the body is not a JSON object")
        given = {name: body[name] for name in kinds if body.get(name) is not None}
        for name, value in given.items():
            if not isinstance(value, kinds[name]):
                kind = "a string" if kinds[name] is str else "an object"
                raise Refusal(400, f"{name} is not {kind}")
        return given

    def find(self, context_id: str) -> Context:
        if context := self.contexts.get(context_id):
            return context
        raise Refusal(404, f"context {context_id} was not found")


def language_named(name: str | None) -> str:
    language = (name or "python").strip().lower()
    if language not in LANGUAGES:
        choices = " or ".join(LANGUAGES)
        raise Refusal(400, f"the language {name!r} is not supported: use {choices}")
    return language


def check_text(what: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeError as error:
        raise Refusal(400, f"{what} is not valid Unicode: {error}") from None


def check_variables(variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        if not isinstance(value, str) or not name or "=" in name or "\0" in name + value:
            raise Refusal(400, f"invalid environment variable {name!r}")
        check_text(f"the environment variable {name!r}", name + value)


async def sandbox_variables(token: str) -> dict[str, str]:
    """Asks envd, which thereby checks the token. A fork has other answers than its source."""
    try:
        reply = await httpclient.AsyncHTTPClient().fetch(ENVD_ENVS, headers={TOKEN: token})
    except (httpclient.HTTPClientError, OSError) as error:
        if getattr(error, "code", None) == 401:
            raise Refusal(401, "missing or invalid access token") from None
        raise Refusal(503, f"cannot read the sandbox's environment: {error}") from None
    return dict(json.loads(reply.body))


class Execute(Handler):
    def prepare(self) -> None:
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()

    async def post(self) -> None:
        sandbox = await sandbox_variables(self.request.headers.get(TOKEN, ""))
        body = self.fields(code=str, context_id=str, language=str, env_vars=dict)
        if "code" not in body:
            raise Refusal(400, "code is missing")
        check_text("code", body["code"])
        check_variables(variables := body.get("env_vars", {}))
        context = self.choose(body.get("context_id"), body.get("language"))
        self.set_header("Content-Type", "application/x-ndjson")
        self.flush()
        keepalive = asyncio.create_task(self.keep_alive())
        try:
            await context.run(
                Execution(body["code"], sandbox, variables, self.emit, self.abandoned)
            )
        finally:
            keepalive.cancel()
        self.emit({"type": "end_of_execution"})

    def choose(self, context_id: str | None, language: str | None) -> Context:
        if context_id and language:
            raise Refusal(400, "give context_id or language, not both")
        if context_id:
            return self.find(context_id)
        return self.contexts.default(language_named(language))

    def emit(self, event: Event) -> None:
        if not self.abandoned.is_set():
            # ASCII only: some SDKs spoil a character that is split between chunks.
            self.write(json.dumps(event, ensure_ascii=True) + "\n")
            self.flush()

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_SECONDS)
            self.emit({"type": "keepalive"})


class AllContexts(Handler):
    def get(self) -> None:
        self.reply([context.describe() for context in self.contexts])

    async def post(self) -> None:
        body = self.fields(language=str, cwd=str)
        language = language_named(body.get("language"))
        cwd = os.path.normpath(os.path.join(self.contexts.home, body.get("cwd", "")))
        if not os.path.isdir(cwd):
            raise Refusal(400, f"cwd {cwd!r} is not a directory")
        context = self.contexts.add(language, cwd)
        try:
            await context.ready()
        except KernelGone as error:
            await self.contexts.remove(context)
            raise Refusal(500, str(error)) from None
        self.reply(context.describe())


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        await self.contexts.remove(self.find(context_id))


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        try:
            await self.find(context_id).restart()
        except KernelGone as error:
            raise Refusal(500, str(error)) from None


class Health(Handler):
    def get(self) -> None:
        self.reply("OK")


def application(contexts: Contexts) -> web.Application:
    shared = {"contexts": contexts}
    return web.Application(
        [
            ("/execute", Execute, shared),
            ("/contexts", AllContexts, shared),
            ("/contexts/([^/]+)", OneContext, shared),
            ("/contexts/([^/]+)/restart", Restart, shared),
            ("/health", Health, shared),
        ],
        log_function=lambda _: None,
    )
