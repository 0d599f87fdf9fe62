"""The `megarl` command. Each subcommand imports what it needs only after its flags are read, so --help is quick."""

import importlib
import io
import os
import platform
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from megarl import console
from megarl.config import credentials
from megarl.config.flags import Parser, parse_settings
from megarl.config.loading import load_config
from megarl.config.methods import COMMAND_OF
from megarl.data.row_checks import RawDataset
from megarl.errors import RunError, UsageError, suggest
from megarl.roles import CRITIC, POLICY

COMMANDS = {
    "train": ("megarl.cli:train", "Train by reinforcement learning. Start it with torchrun to use several processes."),
    "sft": ("megarl.cli:sft", "Train on conversations, completions or plain text."),
    "dpo": ("megarl.cli:dpo", "Train on preference pairs, with DPO."),
    "rm": ("megarl.cli:reward_model", "Train a reward model on preference pairs."),
    "eval": ("megarl.cli:evaluate", "Score a model, an export or a checkpoint on --eval-data, without training."),
    "plan": ("megarl.commands.plan:main", "Predict whether a job fits its GPUs and hosts."),
    "import": ("megarl.cli:import_model", "Convert a Hugging Face model to a Megatron checkpoint."),
    "export": ("megarl.cli:export_model", "Convert a Megatron checkpoint or a run to a Hugging Face model."),
    "score": ("megarl.commands.score:main", "Try rewards on a data set, with no policy."),
    "prepare": ("megarl.commands.prepare_data:main", "Write GSM8K, MATH or a generated task as JSONL."),
    "report": ("megarl.commands.report:main", "Make an HTML report of a run, or compare several."),
    "doctor": ("megarl.commands.doctor:main", "Check the installation. With --train, prove a whole tiny run."),
}


def main(argv: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job may have an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        if command in ("-h", "--help"):
            print(
                "usage: megarl COMMAND [--help], or megarl --version\n",
                *(f"  {name:9}{text}" for name, (_, text) in COMMANDS.items()),
                sep="\n",
            )
            return 0
        if command == "--version" or rest == ["--version"]:
            print(_versions())
            return 0
        if command not in COMMANDS:
            raise UsageError(f"There is no command {command}.{suggest(command, COMMANDS)} See megarl --help.")
        module, _, function = COMMANDS[command][0].partition(":")
        with _noting_errors(), _interrupted_once():
            return getattr(importlib.import_module(module), function)(rest)
    except UsageError as error:
        if os.environ.get("RANK", "0") == "0":
            console.complain(f"Error: {credentials.shown(str(error))}")
        else:
            time.sleep(5)  # torchrun kills every rank when one ends, so let the one that prints end first
        return 2
    except RunError as error:
        console.complain(f"Error: {error}")
        return 1
    except OSError as error:
        if not error.filename:
            raise
        console.complain(f"Error: {error.filename}: {error.strerror}. Correct that, and run the same command.")
        return 1
    except KeyboardInterrupt:
        again = " The same command resumes from the last checkpoint." if command in COMMAND_OF.values() else ""
        console.warn(f"Interrupted.{again}")
        return 130


@contextmanager
def _noting_errors() -> Iterator[None]:
    """Creates the file that MEGARL_ERROR_FILE names after an error of this process's own.

    torchrun exits with 1 for an error as for a killed rank, and the Slurm templates requeue only the latter.
    """
    try:
        yield
    except Exception as error:
        if path := os.environ.get("MEGARL_ERROR_FILE"):
            from megarl.runtime.failure import is_lost_peer

            if not is_lost_peer(error):
                with suppress(OSError):
                    Path(path).touch()
        raise


@contextmanager
def _interrupted_once() -> Iterator[None]:
    """The first Ctrl-C unwinds and cleans up. A second ends the process at once, and its workers follow."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, before)


def train(argv: list[str]) -> int:
    """Follows a recipe's method, or --method, so that one launcher script serves them all."""
    return _launch(parse_settings(Parser("train", COMMANDS["train"][1]), argv, "rl"))


def sft(argv: list[str]) -> int:
    return _launch_method("sft", argv)


def dpo(argv: list[str]) -> int:
    return _launch_method("dpo", argv)


def reward_model(argv: list[str]) -> int:
    return _launch_method("rm", argv)


def _launch_method(method: str, argv: list[str]) -> int:
    given = parse_settings(Parser(method, COMMANDS[method][1]), argv, method)
    if given.setdefault("method", method) != method:
        raise UsageError(f"--method {given['method']} contradicts megarl {method}. Leave it out.")
    return _launch(given)


def _launch(given: dict[str, Any]) -> int:
    if os.environ.get("RANK", "0") == "0":  # before the slow imports
        for task in load_config(given)[0].by_task.values():
            RawDataset([*task.data, *task.eval_data], "", "--data", task).check_limits()
    from megarl.runtime import world
    from megarl.startup.train_job import launch

    try:
        launch(given)
    finally:
        world.stop()
    return 0


def evaluate(argv: list[str]) -> int:
    given = parse_settings(Parser("eval", COMMANDS["eval"][1]), argv)
    from megarl.runtime import world
    from megarl.startup.eval_job import launch_eval

    try:
        launch_eval(given)
    finally:
        world.stop()
    return 0


def _versions() -> str:
    """Returns the versions from the packages' records, since importing them takes many seconds."""
    lines = []
    for name in ("megarl", "megatron-core", "vllm", "transformers", "torch", "fla-core", "transformer-engine"):
        with suppress(metadata.PackageNotFoundError):
            lines.append(f"{name} {metadata.version(name)}")
    return "\n".join([*lines, f"python {platform.python_version()}"])


def _converter(command: str, source: str) -> Parser:
    parser = Parser(command, COMMANDS[command][1])
    parser.add_argument("source", help=source)
    parser.add_argument("destination", type=Path, help="A new or empty folder.")
    parser.add_argument("--verify", action="store_true", help="Read the result back and compare it with the source.")
    return parser


def import_model(argv: list[str]) -> int:
    args = _converter("import", "A hub id or a Hugging Face folder.").parse_args(argv)
    from megarl.commands.convert import to_megatron

    to_megatron(args.source, args.destination, args.verify)
    return 0


def export_model(argv: list[str]) -> int:
    parser = _converter("export", "A converted model, a checkpoint, or a run folder (for its last checkpoint).")
    parser.add_argument("--role", choices=[POLICY.name, CRITIC.name], help="Which model. Default: policy.")
    parser.add_argument("--adapter", action="store_true", help="Write a LoRA run's PEFT adapter, not the merged model.")
    parser.add_argument("--best", action="store_true", help="Of a run folder, the checkpoint that --keep-best kept.")
    args = parser.parse_args(argv)
    from megarl.commands.convert import to_hugging_face

    role = CRITIC if args.role == CRITIC.name else POLICY
    to_hugging_face(args.source, args.destination, role, args.adapter, args.verify, args.best)
    return 0
