"""Where a line chart's marks go. The report's template draws them as SVG, which needs no script and no network."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, cycle

WIDTH = 400
HEIGHT = 190
LEFT = 52
RIGHT = 12
TOP = 10
BOTTOM = 24
MAX_POINTS = 400
COLOURS = 8
DASHES = ((1, 0), (4, 4), (1, 3), (10, 3), (8, 3, 1, 3), (1, 7), (12, 3, 4, 3), (8, 3, 1, 3, 1, 3))  # ink, gap, ...


@dataclass
class Line:
    name: str
    points: list[tuple[float, float]]
    colour: int
    dashes: int = 0

    @property
    def pattern(self) -> str:
        return " ".join(map(str, DASHES[self.dashes % len(DASHES)])) if self.dashes else "none"

    @property
    def stripes(self) -> str:
        """The line's dashes as the stops of a CSS gradient, for the legend."""
        ends = accumulate(DASHES[self.dashes % len(DASHES)])
        return ", ".join(f"{ink} 0 {end}px" for ink, end in zip(cycle(("currentColor", "transparent")), ends))


def _ticks(low: float, high: float) -> list[float]:
    """Returns round numbers that enclose the range."""
    if high - low <= 1e-9 * abs(high):
        low, high = (low - abs(low) / 2, high + abs(high) / 2) if low else (0, 1)
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 5)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Thins a long series to each stretch's lowest and highest point, so that spikes still show."""
    if len(points) <= MAX_POINTS:
        return points
    size = -(-2 * len(points) // MAX_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})


class Chart:
    width = WIDTH
    height = HEIGHT
    left = LEFT
    right = WIDTH - RIGHT

    def __init__(self, title: str, lines: list[Line]) -> None:
        """Every line must have a point."""
        self.title = title
        self.lines = [replace(line, points=_thinned(line.points), colour=line.colour % COLOURS) for line in lines]
        xs, ys = zip(*(point for line in lines for point in line.points), strict=True)
        self.steps = _ticks(0, max(*xs, 4))
        self.levels = _ticks(min(ys), max(ys))

    def x(self, step: float) -> float:
        return round(LEFT + step / self.steps[-1] * (WIDTH - LEFT - RIGHT), 1)

    def y(self, value: float) -> float:
        up = (value - self.levels[0]) / (self.levels[-1] - self.levels[0])
        return round(HEIGHT - BOTTOM - up * (HEIGHT - TOP - BOTTOM), 1)
