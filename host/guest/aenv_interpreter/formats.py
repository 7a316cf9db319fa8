"""The formats that the SDKs expect of Python's values, beyond IPython's own."""

import contextlib
import datetime
import functools
import math
import sys
from typing import Any

from IPython.core.formatters import DisplayFormatter
from IPython.display import display

# Looking at a large value must not exhaust the sandbox: it then has only its text and HTML.
MAX_VALUES = 1_000_000


class Formatter(DisplayFormatter):
    def format(self, obj: Any, include: Any = None, exclude: Any = None) -> Any:
        bundle, metadata = super().format(obj, include, exclude)
        if bundle and not include and not exclude:
            with contextlib.suppress(Exception):  # the value is shown without them
                bundle.update(more_formats(obj))
        return bundle, metadata


def more_formats(value: Any) -> dict[str, Any]:
    if type(value) is str:
        return {"text/plain": value.encode(errors="backslashreplace").decode()}
    if isinstance(value, list | dict) and not hasattr(value, "_repr_json_"):
        return {"application/json": Plain(strict=True).of(value)}
    if is_a(value, "pandas", "DataFrame") and value.size <= MAX_VALUES:
        columns = {name: column.tolist() for name, column in value.items()}
        return {"e2b/data": Plain(strict=False).of(columns)}
    if is_a(value, "matplotlib.figure", "Figure"):
        from . import charts

        return {"e2b/chart": Plain(strict=False).of(charts.describe(value))}
    return {}


def is_a(value: Any, module: str, name: str) -> bool:
    """Is isinstance, but loads no module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


class Plain:
    """Makes JSON of a value. What has no JSON form is refused if strict, and else is text."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._left = strict, MAX_VALUES

    def of(self, value: Any) -> Any:
        if value is None or isinstance(value, int):
            return value
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else None
        if isinstance(value, str):
            return value.encode(errors="backslashreplace").decode()
        if isinstance(value, dict):
            self._spend(len(value))
            return {str(self.of(key)): self.of(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            self._spend(len(value))
            return [self.of(item) for item in value]
        return self._of_object(value)

    def _of_object(self, value: Any) -> Any:
        if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
            return None
        if isinstance(value, datetime.date | datetime.time):
            return value.isoformat()
        if is_a(value, "numpy", "ndarray") or is_a(value, "numpy", "generic"):
            if value.size > self._left:
                raise OverflowError
            return self.of(
                value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
            )
        if self._strict:
            raise TypeError
        return self.of(str(value))

    def _spend(self, count: int) -> None:
        self._left -= count
        if self._left < 0:
            raise OverflowError


def show_saved_pictures() -> None:
    """Makes a picture that is saved under a file's name a result too, as on E2B."""
    from PIL.Image import Image

    save = Image.save

    @functools.wraps(save)
    def save_and_show(image: Image, fp: Any, *args: Any, **kwargs: Any) -> None:
        save(image, fp, *args, **kwargs)
        if isinstance(fp, str):
            with contextlib.suppress(Exception):  # PNG cannot hold every picture
                if png := image._repr_png_():
                    display({"image/png": png, "text/plain": repr(image)}, raw=True)

    Image.save = save_and_show  # type: ignore[method-assign,assignment]


def install(shell: Any) -> None:
    shell.display_formatter = Formatter(parent=shell)
    shell.display_formatter.ipython_display_formatter.enabled = True
    with contextlib.suppress(ImportError):
        show_saved_pictures()
