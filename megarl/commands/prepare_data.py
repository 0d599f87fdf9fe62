"""Write GSM8K or MATH as JSONL, from the hub or from a local copy, or generate puzzles, sums, images or chats."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megarl.commands.complaints_dataset import make_splits
from megarl.commands.shapes_dataset import make_task
from megarl.config.data import DataSettings
from megarl.config.flags import Parser
from megarl.data.files import file_format
from megarl.errors import UsageError
from megarl.rewards.answer_extraction import final_answer

HUB = {"gsm8k": "openai/gsm8k:main", "math": "DigitalLearningGmbH/MATH-lighteval:default"}
BOXED = "Reason step by step, and put your final answer in \\boxed{}."
TAGS = "Reason inside <think> </think> tags, then give only the result inside <answer> </answer> tags."
MAX_ROWS = 10**7


def main(argv: list[str]) -> int:
    parser = Parser("prepare", __doc__)
    parser.add_argument("task", choices=["gsm8k", "math", "countdown", "sums", "shapes", "complaints"])
    parser.add_argument("destination", type=Path, help="A folder for the files, such as train.jsonl and test.jsonl.")
    parser.add_argument("--source", help="A file, a folder or a hub id. A file becomes train.jsonl alone.")
    parser.add_argument("--tags", action="store_true", help="Ask for think and answer tags, for --reward format.")
    parser.add_argument("--rows", type=int, help="Countdown puzzles or images to train on. Default: 10000, or 1000.")
    parser.add_argument("--seed", type=int, default=0, help="For generated tasks. Default: 0.")
    args = parser.parse_args(argv)
    if args.rows is None:
        args.rows = 1000 if args.task == "shapes" else 10000
    images: dict[str, bytes] = {}
    if not 1 <= args.rows <= MAX_ROWS:
        raise UsageError(f"--rows must be between 1 and {MAX_ROWS:,}.")
    if args.task in HUB:
        source = args.source or HUB[args.task]
        names = ["train"] if file_format(source) or Path(source).is_file() else ["train", "test"]
        splits = {name: list(_converted(args.task, source, name, TAGS if args.tags else BOXED)) for name in names}
    elif args.task == "complaints":
        splits = make_splits(random.Random(args.seed))
    else:
        rng = random.Random(args.seed)
        held_out = 64 if args.task == "sums" else min(512, args.rows // 10 + 1)
        if args.task == "shapes":
            rows, images = make_task(rng, args.rows + held_out)
        else:
            rows = _sums(rng) if args.task == "sums" else _countdown(rng, args.rows + held_out)
        splits = {"train": rows[held_out:], "test": rows[:held_out]}
    files = {
        args.destination / f"{name}.jsonl": "".join(json.dumps(row) + "\n" for row in rows).encode()
        for name, rows in splits.items()
    }
    if others := [path for path, text in files.items() if path.exists() and path.read_bytes() != text]:
        raise UsageError(f"{others[0]} exists and holds other rows. Choose another folder, or remove it.")
    for path, text in ({args.destination / name: content for name, content in images.items()} | files).items():
        _write(path, text)
    *first, last = (f"{len(rows):,} rows to {path}" for path, rows in zip(files, splits.values(), strict=True))
    print(f"Wrote {', '.join(first)}{' and ' * bool(first)}{last}.")
    return 0


def _write(path: Path, content: bytes) -> None:
    """Writes the file atomically, since one that is cut at a line's end would pass for a smaller data set."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        partial.rename(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Make room, or choose another folder.") from None


def _converted(task: str, source: str, split: str, instruction: str) -> Iterator[dict[str, Any]]:
    from megarl.data.row_checks import RawDataset

    data = RawDataset([source], split, "--source", DataSettings())
    if missing := data.validate().first_without_answer:
        raise UsageError(f"{missing} has no answer or solution.")
    for _, row in data.rows():
        question = row.content if isinstance(row.content, str) else row.content[-1]["content"]
        answer = list(map(final_answer, row.answer)) if isinstance(row.answer, list) else final_answer(row.answer)
        yield {"question": f"{question}\n\n{instruction}", "answer": answer, "data_source": task}


def _sums(rng: random.Random) -> list[dict[str, Any]]:
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
    rng.shuffle(pairs)
    return [{"question": f"What is {a} + {b}?", "answer": str(a + b), "data_source": "sums"} for a, b in pairs]


def _countdown(rng: random.Random, count: int) -> list[dict[str, Any]]:
    """Returns distinct puzzles, each built from a solution."""
    puzzles: dict[tuple[int, ...], None] = {}
    while len(puzzles) < count:
        numbers = [rng.randint(1, 99) for _ in range(rng.choice([3, 4]))]
        target = numbers[0]
        for n in numbers[1:]:
            target = rng.choice([target + n, target - n, target * n, *([target // n] if target % n == 0 else [])])
        if 1 <= target <= 999:
            puzzles[target, *sorted(numbers)] = None
    ask = "Using each of the numbers {} once, and + - * / and brackets, write an expression that equals {}. " + TAGS
    return [
        {"question": ask.format(nums, target), "nums": nums, "target": target, "data_source": "countdown"}
        for target, *nums in puzzles
    ]
