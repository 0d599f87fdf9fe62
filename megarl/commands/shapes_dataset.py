"""A counting task with generated images."""

import io
import random
from typing import Any

from PIL import Image, ImageDraw

CELL = 64
SIDE = 4
COLOURS = {"red": "#d62728", "blue": "#1f5fd6", "green": "#2ca02c"}
MOST = 5  # of the shapes that are asked about, and of the others


def make_task(rng: random.Random, count: int) -> tuple[list[dict[str, Any]], dict[str, bytes]]:
    """Returns the rows, and the files that they name."""
    rows = []
    files = {}
    for number in range(count):
        colour = rng.choice(list(COLOURS))
        shape = rng.choice(["circle", "square"])
        wanted = rng.randint(1, MOST)
        others = [(c, s) for c in COLOURS for s in ("circle", "square") if c != colour]
        items = [(colour, shape)] * wanted + rng.choices(others, k=rng.randint(0, MOST))
        name = f"images/{number:06d}.png"
        files[name] = _image(rng, items)
        question = f"<image>How many {colour} {shape}s are there?"
        rows.append({"question": question, "images": [name], "answer": str(wanted), "data_source": "shapes"})
    return rows, files


def _image(rng: random.Random, items: list[tuple[str, str]]) -> bytes:
    image = Image.new("RGB", (CELL * SIDE, CELL * SIDE), "white")
    file = io.BytesIO()
    canvas = ImageDraw.Draw(image)
    for (colour, shape), cell in zip(items, rng.sample(range(SIDE**2), len(items)), strict=True):
        size = rng.randint(30, 44)
        x, y = (CELL * at + rng.randint(4, CELL - size - 4) for at in divmod(cell, SIDE))
        (canvas.ellipse if shape == "circle" else canvas.rectangle)((x, y, x + size, y + size), fill=COLOURS[colour])
    image.save(file, "PNG")
    return file.getvalue()
