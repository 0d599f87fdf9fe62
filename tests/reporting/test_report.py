import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from megarl.cli import main
from megarl.console import printable
from tests.support import tiny

HOSTILE = "<script>document.title='ran'</script><img src=x>\x1b[2J"


def run_folder(folder, steps=12, **settings):
    folder.mkdir()
    rows = [
        {
            "step": n,
            "reward/mean": n / 10,
            f"source/{HOSTILE}/reward/mean": 1,
            "entropy": 2.0**-n,
            "groups/tied": 1,
            "kl": None,
            "length/truncated": 0.9,
        }
        for n in range(1, steps + 1)
    ]
    with tiny.write_rows(folder / "metrics.jsonl", rows).open("a") as file:
        file.write('{"step": 13, "rew')
    sample = {"step": 1, "group": 0, "prompt": HOSTILE, "response": HOSTILE, "finish_reason": "stop", "reward": None}
    tiny.write_rows(folder / "samples.jsonl", [sample] * 2)
    (folder / "config.yaml").write_text(f"model: <b>\nlr: {settings.get('lr', 1)}\nseed: 0")
    return str(folder)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data + "\n"


def test_an_unfinished_run_is_reported_and_its_text_stays_text(tmp_path):
    assert main(["report", run_folder(tmp_path / "a")]) == 0
    page = Page((tmp_path / "a" / "report.html").read_text())
    assert page.tags.count("svg") == 4 and not {"script", "img"} & set(page.tags) and printable(HOSTILE) in page.text
    assert all(finding in page.text for finding in ("No learning signal", "Collapsing entropy", "Mostly truncated"))
    assert "\x1b" not in printable(HOSTILE)


def test_comparing_runs(tmp_path):
    folders = run_folder(tmp_path / "a", 5000), run_folder(tmp_path / "b", 1, lr=2), run_folder(tmp_path / "c", 0)
    assert main(["report", *folders, "--output", str(tmp_path / "all.html")]) == 0
    page = Page((tmp_path / "all.html").read_text())
    assert "\nlr\n" in page.text and "\nseed\n" not in page.text and page.tags.count("polyline") == 10
    assert main(["report", str(tmp_path)]) == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(tmp_path):
    main(["report", run_folder(tmp_path / "a")])
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr", f"--user-data-dir={tmp_path}/profile"]
    command = [
        "chromium",
        *flags,
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--dump-dom",
        (tmp_path / "a/report.html").as_uri(),
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    page = Page(result.stdout)
    assert (
        "CONSOLE" not in result.stderr
        and page.tags.count("svg") == 4
        and "script" not in page.tags
        and "<script>" in page.text
    )
