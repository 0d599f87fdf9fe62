"""Line charts as inline SVG, so that a report needs no script and no network."""

import math
from dataclasses import dataclass
from html import escape

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 400, 190, 52, 12, 10, 24
MAX_POINTS = 400
COLOURS = 8


@dataclass
class Line:
    name: str
    points: list[tuple[float, float]]
    colour: int
    dashed: bool = False


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if low else (0, 1)
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """A long run keeps each stretch's lowest and highest point, so that spikes still show."""
    if len(points) <= MAX_POINTS:
        return points
    size = -(-2 * len(points) // MAX_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})


def chart(title: str, lines: list[Line]) -> str:
    if not (lines := [line for line in lines if line.points]):
        return ""
    xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
    steps, levels = _ticks(0, max(*xs, 4)), _ticks(min(ys), max(ys))

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = x / steps[-1], (y - levels[0]) / (levels[-1] - levels[0])
        return round(LEFT + across * (WIDTH - LEFT - RIGHT), 1), round(
            HEIGHT - BOTTOM - up * (HEIGHT - TOP - BOTTOM), 1
        )

    parts, legend = [], []
    for level in levels:
        y = place(0, level)[1]
        parts.append(f'<path class="grid" d="M{LEFT} {y}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{level:.4g}</text>')
    parts += [f'<text x="{place(x, 0)[0]}" y="{HEIGHT - 6}" text-anchor="middle">{x:g}</text>' for x in steps]
    for line in lines:
        style, name, points = (
            f"c{line.colour % COLOURS}{' dashed' * line.dashed}",
            escape(line.name),
            _thinned(line.points),
        )
        path = " ".join("{},{}".format(*place(*point)) for point in points)
        parts.append(f'<g class="{style}"><polyline points="{path}"/>')
        for point in points if len(points) <= 60 else ():
            x, y = place(*point)
            parts.append(
                f'<circle cx="{x}" cy="{y}" r="2.5"><title>{name}, step {point[0]}: {point[1]:.4g}</title></circle>'
            )
        parts.append("</g>")
        legend.append(f'<span><i class="{style}"></i>{name}</span>')
    picture = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f'<figure><figcaption>{escape(title)}</figcaption>{picture}<p class="legend">{"".join(legend)}</p></figure>'
