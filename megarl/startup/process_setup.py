"""What every kind of job does first: hide its secrets, divert the libraries' output, and join the other ranks."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from megarl import console
from megarl.config.credentials import hiding_credentials
from megarl.config.root_config import Config
from megarl.runtime import device, stopping, world
from megarl.runtime.ranks import RankGroup


class JobProcess(NamedTuple):
    ranks: RankGroup
    cleanup: ExitStack
    log_in: Callable[[Path], None]  # from then on the diverted output goes to that folder's logs/


@contextmanager
def job_process(config: Config) -> Iterator[JobProcess]:
    with hiding_credentials(dict(config)), console.diverted() as log_to, ExitStack() as cleanup:
        cleanup.enter_context(stopping.ending_with_the_launcher())
        ranks = world.start(config.timeout_minutes, config.save_timeout_minutes)
        device.select(ranks.local_rank)
        yield JobProcess(ranks, cleanup, lambda folder: log_to(folder / "logs" / f"rank_{ranks.rank}.log"))
