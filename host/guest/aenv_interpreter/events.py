"""Turns a kernel's messages into the lines that the SDKs read."""

import re
import time
from typing import Any

Event = dict[str, Any]

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}
BASE64 = ("png", "jpeg", "pdf")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def translate(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_result" | "display_data" | "update_display_data":
            return result(content["data"], main=kind == "execute_result")
        case "error":
            return exception(content)
    return None


def result(bundle: dict[str, Any], main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": main}
    for mime, value in bundle.items():
        if mime not in FORMATS:
            event.setdefault("extra", {})[mime] = value
        elif FORMATS[mime] in BASE64 and isinstance(value, str):
            event[FORMATS[mime]] = value.replace("\n", "")  # strict decoders refuse them
        else:
            event[FORMATS[mime]] = value
    return event


def exception(content: dict[str, Any]) -> Event:
    traceback = COLOUR.sub("", "\n".join(content.get("traceback") or []))
    return error(content["ename"], content["evalue"], traceback)


def error(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}
