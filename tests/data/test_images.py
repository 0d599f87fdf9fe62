import base64
import io

import datasets
import pytest
from PIL import Image

from megarl import images
from megarl.config.data import DataSettings, GivenRows
from megarl.data.prompts import _cut_at
from megarl.data.row_checks import RawDataset
from megarl.errors import UsageError
from tests.support import tiny
from tests.support.vision import image

TEXT, IMAGE = {"type": "text", "text": "What?"}, {"type": "image"}


def content(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def read(source, **settings):
    data = RawDataset(
        [source if isinstance(source, GivenRows) else str(source)], "train", "--data", DataSettings(**settings)
    )
    data.validate()
    return [row for _, row in data.rows()]


def chat(*parts):
    return [{"role": "user", "content": list(parts)}]


PNG = content(image(0, 6, 4))
URI = "data:image/png;base64," + base64.b64encode(PNG).decode()


@pytest.mark.parametrize(
    "row",
    [
        {"question": "<image>What?", "images": ["sub/a.png"]},
        {"question": "What?", "Image": "sub/a.png"},
        {"prompt": "What?", "image": {"path": "sub/a.png", "bytes": None}},
        {"prompt": [{"role": "user", "content": "<image>What?"}], "images": [{"image": "sub/a.png"}]},
        {"prompt": chat(IMAGE | {"text": None}, TEXT), "images": "['sub/a.png']"},
        {"messages": chat(IMAGE | {"image": "sub/a.png"}, TEXT)},
        {"messages": chat({"type": "image_url", "image_url": {"url": URI}}, TEXT), "images": []},
        {"question": "What?", "image": URI.partition(",")[2]},
    ],
)
def test_every_form_gives_the_same(tmp_path, row):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "a.png").write_bytes(PNG)
    (found,) = read(tiny.write_rows(tmp_path / "rows.jsonl", [row]))
    assert found.content == chat(IMAGE, TEXT) and list(map(images.content_of, found.images)) == [PNG]


def test_a_data_sets_image_feature_and_pillows_images(tmp_path):
    rows = [{"question": "What?", "photo": image(0, 6, 4)}, {"question": "None?", "photo": None}]
    table = datasets.Dataset.from_list(rows).cast_column("photo", datasets.Image())
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "folder")
    for source in (GivenRows(rows), GivenRows(table), tmp_path / "rows.parquet", tmp_path / "folder"):
        first, second = read(source, image_column="photo")
        assert images.decode(first.images[0]).tobytes() == image(0, 6, 4).tobytes() and not second.images


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "gone.png"}, "gone.png, which is no file"),
        ({"image": "rows.jsonl"}, "cannot be read: it is none of PNG"),
        ({"image": "http://127.0.0.1:9/a.png"}, "none is ever fetched"),
        ({"image": "huge.png"}, "more than 64,000,000 pixels"),
        ({"question": "<image><image>", "image": URI}, "marks 2 images in its prompt and has 1"),
        ({"prompt": chat(IMAGE, TEXT)}, "marks 1 images in its prompt and has 0"),
        ({"image": 5}, "image of type int"),
        ({"video": "a.mp4"}, "column video, and neither video nor audio"),
        ({"prompt": chat({"type": "audio"}, TEXT)}, "part of type audio"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    if row.get("image") == "huge.png":
        Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    with pytest.raises(UsageError, match=f"rows.jsonl, line 2 .*{message}"):
        read(
            tiny.write_rows(
                tmp_path / "rows.jsonl", [{"question": "a", "video": "A title"}, {"question": "What?"} | row]
            )
        )


def test_decoding_gives_upright_rgb():
    exif, red = Image.Exif(), Image.new("RGB", (4, 2), "red")
    exif[0x0112] = 6
    assert images.decode(content(red, "JPEG", exif=exif)).size == (2, 4)
    for stored, wanted in {
        content(red.convert("P")): (255, 0, 0),
        content(red.convert("CMYK"), "TIFF"): (255, 0, 0),
        content(Image.new("L", (2, 2), 9)): (9, 9, 9),
        content(Image.new("I;16", (2, 2), 257 * 9)): (9, 9, 9),
        content(Image.new("RGBA", (2, 2), (0, 0, 0, 0))): (255, 255, 255),
        content(Image.new("P", (2, 2), 0), transparency=0): (255, 255, 255),
    }.items():
        assert images.decode(stored).getpixel((0, 0)) == wanted
    with pytest.raises(UsageError, match="cannot be read"):
        images.decode(content(image(0, 64, 64))[:-200])


def test_a_cut_never_falls_inside_a_image():
    found = (images.ImageInput(b"", "", 3, (7,) * 4),)
    assert [_cut_at(excess, found) for excess in (-2, 3, 4, 6, 7, 8)] == [0, 3, 7, 7, 7, 8]
