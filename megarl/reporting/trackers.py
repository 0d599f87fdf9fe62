"""TensorBoard and Weights & Biases. A tracker that fails is dropped with a warning; training goes on."""

import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl import console
from megarl.checkpoint.run_folder import RunFolder, write_atomically
from megarl.config.run import RunSettings
from megarl.errors import first_line

FINISH_SECONDS = 30.0  # for the last upload, which would otherwise wait as long as an outage lasts


class TensorBoard:
    def __init__(self, settings: RunSettings, recorded: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(
            str(Path(settings.out).expanduser() / "tensorboard"), purge_step=step + 1 if step else 0
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, settings: RunSettings, recorded: dict[str, Any], step: int) -> None:
        import wandb

        self.out = out = Path(settings.out).expanduser().resolve()
        branches = bool(settings.resume_from) and not RunFolder(out).steps()
        # The command line, the script, its repository's changes and what is printed can all hold credentials.
        options = wandb.Settings(
            x_disable_meta=True,
            save_code=False,
            disable_git=True,
            console="off",
            finish_timeout=FINISH_SECONDS,
            finish_timeout_raises=True,
        )
        self.run = wandb.init(
            project=settings.wandb_project,
            name=out.name,
            dir=out,
            config=recorded,
            id=wandb_run_id(out, resumes=step > 0 and not branches),
            resume="allow",
            settings=options,
        )
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log(metrics | {"step": step})

    def close(self) -> None:
        try:
            self.run.finish()
        except TimeoutError:
            console.warn(
                f"Weights & Biases did not take all metrics within {FINISH_SECONDS:g} s. "
                f"To send the rest, run: wandb sync {self.out / 'wandb' / 'latest-run'}"
            )


def wandb_run_id(out: Path, resumes: bool) -> str:
    """Returns the run folder's id for a resumed run. Any other gets a new one, which is stored there."""
    file = out / "wandb" / "run_id"
    if resumes and file.exists():
        return file.read_text().strip()
    run_id = secrets.token_hex(8)
    write_atomically(file, run_id + "\n")
    return run_id


class Trackers:
    def __init__(self, settings: RunSettings, recorded: dict[str, Any], step: int) -> None:
        self.open: list[Any] = []
        for kind, wanted in ((TensorBoard, settings.tensorboard), (WeightsAndBiases, settings.wandb_project)):
            if wanted:
                self._attempt(kind, lambda kind=kind: self.open.append(kind(settings, recorded, step)))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        for tracker in list(self.open):
            self._attempt(type(tracker), tracker.log, step, metrics)

    def close(self) -> None:
        for tracker in list(self.open):
            self._attempt(type(tracker), tracker.close)

    def _attempt(self, kind: type, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self.open = [tracker for tracker in self.open if not isinstance(tracker, kind)]
            console.warn(
                f"{kind.__name__} failed ({first_line(error)}) and is switched off. metrics.jsonl has everything."
            )
