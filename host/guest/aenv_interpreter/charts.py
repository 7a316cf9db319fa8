"""Reads the data back out of a matplotlib figure that has been drawn."""

import re
from collections.abc import Callable
from typing import Any

import numpy
from matplotlib import category, collections, container, dates, patches, ticker

Chart = dict[str, Any]

UNIT = re.compile(r"\s[(\[]([^()\[\]]+)[)\]]\s*$")  # as in "Time (s)"


def describe(figure: Any) -> Chart:
    charts = [plot(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    title = figure._suptitle.get_text() if figure._suptitle else None
    if len(charts) == 1:
        return charts[0] | {"title": charts[0]["title"] or title}
    return {"type": "superchart" if charts else "unknown", "title": title, "elements": charts}


def plot(axes: Any) -> Chart:
    chart: Chart = {"type": "unknown", "title": axes.get_title() or None, "elements": []}
    if axes.name == "rectilinear":
        for read in pie, bars, boxes, lines, scatter:
            if found := read(axes):
                return chart | found
    return chart


def pie(axes: Any) -> Chart | None:
    slices = [
        {"label": p.get_label(), "angle": round(float(abs(p.theta2 - p.theta1)), 4), "radius": p.r}
        for p in axes.patches
        if isinstance(p, patches.Wedge)
    ]
    return {"type": "pie", "elements": slices} if slices else None


def bars(axes: Any) -> Chart | None:
    groups: list[Any] = [c for c in axes.containers if isinstance(c, container.BarContainer)]
    if not groups:
        return None
    across = int(groups[0].orientation == "horizontal")
    places, values = axis_pair(axes, across)
    name = namer(places)
    elements = [
        {
            "label": name(bar.get_bbox().get_points()[:, across].mean()),
            "group": label(group, f"Group {i}"),
            "value": value,
        }
        for i, group in enumerate(groups)
        for bar, value in zip(group, group.datavalues, strict=True)
    ]
    return {"type": "bar", "elements": elements} | labels(places, values)


def boxes(axes: Any) -> Chart | None:
    """A box plot leaves only plain lines and patches, so it is known by its shape."""
    outlines = [line.get_xydata() for line in axes.lines]
    outlines += [p.get_path().vertices for p in axes.patches if isinstance(p, patches.PathPatch)]
    outlines = [o[:5] for o in outlines if len(o) in (5, 6) and (o[0] == o[4]).all()]
    for across in 0, 1:
        places, values = axis_pair(axes, across)
        found = [box(axes, outline, across) for outline in outlines]
        if found and all(found):
            return {"type": "box_and_whisker", "elements": found} | labels(places, values)
    return None


def box(axes: Any, outline: Any, across: int) -> Chart | None:
    sides = outline[:, across].min(), outline[:, across].max()
    middle, whiskers, medians, outliers = sum(sides) / 2, [], [], []
    for line in axes.lines:
        at, values = line.get_xydata()[:, across], line.get_xydata()[:, 1 - across]
        if line.get_linestyle() == "None":
            if len(at) and numpy.allclose(at, middle) and line.get_marker() != "^":  # the mean
                outliers = list(values)
        elif len(at) == 2 and numpy.allclose(at, middle):
            whiskers.append(values)
        elif len(at) == 2 and numpy.allclose(at, sides):
            medians.append(values[0])
    if len(whiskers) != 2 or not medians:
        return None
    return {
        "label": namer(axis_pair(axes, across)[0])(middle),
        "min": numpy.min(whiskers),
        "first_quartile": outline[:, 1 - across].min(),
        "median": medians[0],
        "third_quartile": outline[:, 1 - across].max(),
        "max": numpy.max(whiskers),
        "outliers": outliers,
    }


def lines(axes: Any) -> Chart | None:
    drawn = [line for line in axes.lines if line.get_transform() is axes.transData]  # no axhline
    series = [(label(line, f"Line {i}"), line.get_xydata()) for i, line in enumerate(drawn)]
    return points("line", axes, series)


def scatter(axes: Any) -> Chart | None:
    drawn = [c for c in axes.collections if isinstance(c, collections.PathCollection)]
    series = [(label(c, f"Group {i}"), c.get_offsets()) for i, c in enumerate(drawn)]
    return points("scatter", axes, series)


def points(kind: str, axes: Any, series: list[tuple[str, Any]]) -> Chart | None:
    elements = []
    for name, xy in series:
        xs, ys = numpy.ma.filled(xy, numpy.nan).T
        if pairs := list(zip(readable(axes.xaxis, xs), readable(axes.yaxis, ys), strict=True)):
            elements.append({"label": name, "points": pairs})
    if not elements:
        return None
    chart = {"type": kind, "elements": elements} | labels(axes.xaxis, axes.yaxis)
    for name, axis in ("x", axes.xaxis), ("y", axes.yaxis):
        chart[f"{name}_scale"] = scale(axis)
        chart[f"{name}_ticks"] = readable(axis, axis.get_majorticklocs())
        chart[f"{name}_tick_labels"] = [text.get_text() for text in axis.get_ticklabels()]
    return chart


def axis_pair(axes: Any, across: int) -> tuple[Any, Any]:
    """Returns the axis along which bars or boxes stand, and then that of their values."""
    return (axes.yaxis, axes.xaxis) if across else (axes.xaxis, axes.yaxis)


def scale(axis: Any) -> str:
    if isinstance(axis.get_major_locator(), dates.DateLocator):
        return "datetime"
    if isinstance(axis.units, category.UnitData):
        return "categorical"
    return str(axis.get_scale())


def readable(axis: Any, numbers: Any) -> list[Any]:
    """Undoes matplotlib's conversion of dates and categories to numbers."""
    match scale(axis):
        case "datetime":
            return [dates.num2date(n) if numpy.isfinite(n) else None for n in numbers]
        case "categorical":
            names = list(axis.units._mapping)
            return [names[int(n)] if n in range(len(names)) else float(n) for n in numbers]
    return [float(n) for n in numbers]


def namer(axis: Any) -> Callable[[float], str]:
    """Returns what names a place: the nearest tick's text if ticks were chosen, else its value."""
    ticks, texts = axis.get_majorticklocs(), [text.get_text() for text in axis.get_ticklabels()]
    chosen = scale(axis) == "categorical" or isinstance(
        axis.get_major_locator(), ticker.FixedLocator
    )

    def name(place: float) -> str:
        if chosen and texts:
            return str(texts[numpy.abs(numpy.subtract(ticks, place)).argmin()])
        if scale(axis) == "datetime":
            return str(dates.num2date(place).isoformat())
        return f"{place:.12g}"

    return name


def label(artist: Any, otherwise: str) -> str:
    text = str(artist.get_label() or "_")
    return otherwise if text.startswith("_") else text  # matplotlib's mark for none


def labels(x: Any, y: Any) -> Chart:
    chart: Chart = {}
    for name, axis in ("x", x), ("y", y):
        text = axis.get_label_text()
        unit = UNIT.search(text)
        chart |= {f"{name}_label": text or None, f"{name}_unit": unit[1] if unit else None}
    return chart
