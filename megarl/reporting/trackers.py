"""TensorBoard and Weights & Biases. A tracker that fails is dropped with a warning; training goes on."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl import console
from megarl.config.run import RunSettings
from megarl.errors import first_line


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

        out = Path(settings.out).expanduser().resolve()
        same_run = {"id": hashlib.sha256(bytes(out)).hexdigest()[:16], "resume": "allow"}
        self.run = wandb.init(project=settings.wandb_project, name=out.name, dir=out, config=recorded, **same_run)  # type: ignore[arg-type,unused-ignore]
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log(metrics | {"step": step})

    def close(self) -> None:
        self.run.finish()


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
