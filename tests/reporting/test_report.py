import os
import re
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


def pair_run(folder, held_out, accuracy=0.7):
    folder.mkdir()
    trained = {"loss": 0.6, "accuracy": 0.7, "margin": 0.2, "chosen_reward": 0.1, "rejected_reward": -0.1}
    trained |= {"grad_norm": 1, "speed/tokens_per_device_second": 900, "memory/policy_gib": 3}
    rows = [
        {"step": 10 * n, "eval/loss": loss, "eval/accuracy": accuracy if n else 0} | (trained if n else {})
        for n, loss in enumerate(held_out)
    ]
    tiny.write_rows(folder / "metrics.jsonl", rows)
    (folder / "config.yaml").write_text("method: dpo\nmodel: m\nbeta: 0.1")
    return str(folder)


def test_a_run_on_pairs_has_its_own_figures_and_none_of_rl(tmp_path):
    assert main(["report", pair_run(tmp_path / "a", [0.69, 0.6, 0.61])]) == 0
    page = Page((tmp_path / "a" / "report.html").read_text())
    titles = ["Loss", "Held-out loss", "Share of pairs ranked correctly", "Margin of the chosen side", "Gradient norm"]
    assert all(f"\n{title}\n" in page.text for title in [*titles, "Tokens a second on each device", "dpo"])
    assert page.tags.count("svg") == 8 and "0.690 → 0.610" in page.text and "Nothing looks wrong" in page.text
    assert "\nReward\n" not in page.text and "group" not in page.text and "None yet" not in page.text


@pytest.mark.parametrize(
    ("held_out", "accuracy", "finding"),
    [
        ([0.69, 0.5, 0.6], 0.7, "Overfitting: held-out loss was 0.500 at step 10"),
        ([0.69, 0.9], 0.7, "Held-out loss rose from 0.690 to 0.900"),
        ([0.69, 0.69], 0.48, "No better than chance: 48%"),
    ],
)
def test_findings_on_held_out_pairs(tmp_path, held_out, accuracy, finding):
    assert main(["report", pair_run(tmp_path / "a", held_out, accuracy)]) == 0
    page = Page((tmp_path / "a" / "report.html").read_text())
    assert finding in page.text and page.tags.count("li") == 1


def test_comparing_runs_of_two_methods(tmp_path):
    assert main(["report", run_folder(tmp_path / "a"), pair_run(tmp_path / "b", [0.69, 0.6])]) == 0
    page = Page((tmp_path / "a" / "report.html").read_text())
    assert page.tags.count("svg") == 4 + 8 and "0.100 → 1.200" in page.text and "0.690 → 0.600" in page.text
    assert "None yet" not in page.text


def test_settings_that_differ_are_written_as_in_a_recipe(tmp_path):
    folders = run_folder(tmp_path / "a"), run_folder(tmp_path / "b")
    with (tmp_path / "b/config.yaml").open("a") as file:
        file.write("\nshuffle: false\nstop: [fin, 完]")
    main(["report", *folders, "--output", str(tmp_path / "all.html")])
    text = Page((tmp_path / "all.html").read_text()).text
    assert "\nshuffle\nnull\nfalse\n" in text and '\n["fin", "完"]\n' in text


def test_a_run_keeps_its_colour_in_a_chart_that_another_run_lacks(tmp_path):
    figures = {"a": {"loss": 1}, "b": {"loss": 2, "lr": 1e-6, "grad_norm": 1, "critic/grad_norm": 2}}
    for name, row in figures.items():
        (tmp_path / name).mkdir()
        tiny.write_rows(tmp_path / name / "metrics.jsonl", [{"step": 1} | row])
    main(["report", *(str(tmp_path / name) for name in figures), "--output", str(tmp_path / "all.html")])
    charts = re.findall(r"<figcaption>(.*?)</figcaption>(.*?)</figure>", (tmp_path / "all.html").read_text(), re.S)
    colours = {title: re.findall(r'<g class="c(\d)', body) for title, body in charts}
    assert colours == {"Loss": ["0", "1"], "Learning rate": ["1"], "Gradient norm": ["1", "1"]}


def test_prompts_that_changed_between_the_first_evaluation_and_the_last(tmp_path):
    """Row 0 is gained and row 1 lost. Row 2 stays right by its majority, and row 3 has no reward at the end."""
    passes = {
        0: [[0, 0, 1], [1, 1, 1], [1, 1, 0], [1]],
        2: [[0], [1], [0], [0]],
        10: [[1, 0, 1], [0], [0, 1, 1], [None]],
    }
    folder = run_folder(tmp_path / "a")
    (tmp_path / "a/eval").mkdir()
    for step, groups in passes.items():
        saved = [
            {"row": row, "prompt": HOSTILE, "answer": None, "response": f"{row} at {step}: {reward}"}
            | {"step": step, "reward": reward, "passed": reward == 1}
            for row, group in enumerate(groups)
            for reward in group
        ]
        tiny.write_rows(tmp_path / "a/eval" / f"step_{step}.jsonl", saved)
    main(["report", folder])
    page = Page((tmp_path / "a/report.html").read_text())
    assert "Step 0 to 10, of 3 prompts" in page.text and not {"script", "img"} & set(page.tags)
    assert re.findall(r"From \w+ to \w+: \d+|\d at \d+: \d", page.text) == [
        *("From wrong to right: 1", "0 at 0: 0", "0 at 10: 1"),
        *("From right to wrong: 1", "1 at 0: 1", "1 at 10: 0"),
    ]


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
