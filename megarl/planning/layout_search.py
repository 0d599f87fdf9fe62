"""The layouts of a job that fit, fastest first."""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from megarl.config.planned import ENGINE_SIZES, TRAINER_SIZES
from megarl.config.root_config import Config
from megarl.families.parallelism_checks import layout_problems, rollout_dp_sizes, tp_sizes
from megarl.planning.auto_settings import choose, engine_alone, frugal, trainer_alone, without_training
from megarl.planning.engine_timing import EngineTiming
from megarl.planning.estimate import Estimate, Hardware, Models
from megarl.planning.gpu_specs import CPU, Speeds, from_table, gpu_with_memory
from megarl.planning.offline_timing import timing_of
from megarl.planning.pass_settings import fullness
from megarl.planning.workload import Workload
from megarl.roles import POLICY

MAX_PP = 16
MAX_CP = 16
MAX_TP_NODES = 4  # of an engine
MAX_ENGINE_NODES = 8  # with --rollout-dp
ONE_RANK: dict[str, Any] = dict.fromkeys((*TRAINER_SIZES, *ENGINE_SIZES, "virtual_stages"), 1) | {"stage_layers": []}

Sizes = dict[str, int]


def table_speeds(hardware: Hardware) -> Speeds:
    """Returns the rates that a layout is chosen by. None is measured, so the choice is the same at every start."""
    return from_table(hardware.card or gpu_with_memory(hardware.gpu_bytes / 2**30)) if hardware.gpu_bytes else CPU


@dataclass
class LayoutSearch:
    """A layout is a trainer's sizes and an engine's. The memory settings that `config` gives stay fixed."""

    config: Config
    models: Models
    hardware: Hardware
    fixed: Mapping[str, Any]  # the layout settings that stay too
    trains: bool = True

    def __post_init__(self) -> None:
        self.config = self.config.replace(**ONE_RANK | dict(self.fixed))

    @cached_property
    def trainers(self) -> list[Sizes]:
        """Those that the models and the ranks allow, with tensor parallelism inside a node."""
        ranks = self.hardware.ranks
        experts = self.models[POLICY].experts
        options = (
            self._options("tp", _divisors(self.hardware.gpus_per_node)),
            self._options("pp", [pp for pp in _divisors(ranks) if pp <= MAX_PP]),
            self._options("cp", [cp for cp in _divisors(ranks) if cp <= MAX_CP]),
            self._options("ep", _divisors(math.gcd(ranks, experts or 1))),
        )
        found = (
            {"tp": tp, "pp": pp, "cp": cp, "ep": ep}
            for tp, pp, cp, ep in product(*options)
            if ranks % (tp * pp * math.lcm(cp, ep)) == 0 and (pp > 1 or self.config.virtual_stages == 1)
        )
        return [sizes for sizes in found if self._suits_the_models(self.config.replace(**sizes))]

    @cached_property
    def engines(self) -> list[Sizes]:
        """Those that the policy and the ranks allow. Unless a size is given, they fill whole nodes or divide one."""
        if self.config.is_offline:
            return [{}]
        arch = self.models[POLICY]
        per_node = self.hardware.gpus_per_node

        def is_tried(tp: int, dp: int) -> bool:
            if all(size == self.fixed.get(name, 1) for name, size in zip(ENGINE_SIZES, (tp, dp), strict=True)):
                return True
            largest = MAX_TP_NODES if dp == 1 else MAX_ENGINE_NODES if per_node % tp == 0 else 0
            return tp * dp <= largest * per_node and (per_node % (tp * dp) == 0 or tp * dp % per_node == 0)

        return [
            {"rollout_tp": tp, "rollout_dp": dp}
            for tp in tp_sizes(arch, engine=True)
            for dp in rollout_dp_sizes(arch, tp)
            if (tp, dp) == (self.fixed.get("rollout_tp", tp), self.fixed.get("rollout_dp", dp))
            and self.hardware.ranks % (tp * dp) == 0
            and is_tried(tp, dp)
        ]

    def _options(self, name: str, sizes: list[int]) -> list[int]:
        return [self.fixed[name]] if name in self.fixed else sizes

    def _suits_the_models(self, layout: Config) -> bool:
        return not any(layout_problems(arch, layout, "", role == POLICY, False) for role, arch in self.models.items())

    def plan(self, sizes: Mapping[str, int]) -> Estimate:
        """Returns the plan of one layout."""
        return (choose if self.trains else without_training)(self.config.replace(**sizes), self.models, self.hardware)

    def ranked(self, speeds: Speeds | None = None) -> Iterator[tuple[float, Estimate]]:
        """Yields the layouts that fit, with the seconds of a step, fastest first.

        A step takes at least as long as its trainer and its engine would with the card to themselves. Layouts are
        planned in the order of that bound, so the first few come after a small part of the work.
        """
        speeds = speeds or table_speeds(self.hardware)
        work = Workload.expected(self.config)
        engines = [(self._least_rollout(sizes, speeds, work), sizes) for sizes in self.engines]
        engines = [engine for engine in engines if engine[0] < math.inf]
        trainers = [(self._least_training(sizes, speeds, work), sizes) for sizes in self.trainers] if engines else []
        bounded = [(first[0] + second[0], first[1] | second[1]) for first, second in product(trainers, engines)]
        waiting: list[tuple[float, int, Estimate]] = []
        for number, (bound, sizes) in enumerate(sorted(bounded, key=lambda pair: pair[0])):
            if bound == math.inf:
                break
            while waiting and waiting[0][0] <= bound:
                seconds, _, estimate = heapq.heappop(waiting)
                yield seconds, estimate
            if not (estimate := self.plan(sizes)).shortfalls:
                heapq.heappush(waiting, (timing_of(estimate, speeds, work).phases()["step"], number, estimate))
        yield from ((seconds, estimate) for seconds, _, estimate in sorted(waiting))

    def fastest(self) -> Estimate | None:
        return next((estimate for _, estimate in self.ranked()), None)

    def closest(self) -> Estimate:
        """Returns the plan of the layout that comes nearest to fitting, for a job that no layout holds."""

        def need(sizes: Sizes) -> float:
            return min(map(fullness, frugal(self.config.replace(**sizes), self.models, self.hardware)))

        def engine_need(sizes: Sizes) -> float:
            alone = engine_alone(self.config.replace(**sizes), self.models, self.hardware)[0]
            return alone.peak("rollout") + alone.sequence_bytes + alone.prefill_bytes

        engine = {} if self.config.is_offline else min(self.engines, key=engine_need)
        return self.plan(min((trainer | engine for trainer in self.trainers), key=need))

    def _least_rollout(self, sizes: Sizes, speeds: Speeds, work: Workload) -> float:
        if self.config.is_offline:
            return 0.0
        plans = engine_alone(self.config.replace(**sizes), self.models, self.hardware)
        return min((EngineTiming(one, speeds, work).seconds() for one in plans if not one.shortfalls), default=math.inf)

    def _least_training(self, sizes: Sizes, speeds: Speeds, work: Workload) -> float:
        if self.config.is_offline or not self.trains:
            return 0.0
        plans = trainer_alone(self.config.replace(**sizes), self.models, self.hardware)
        return min((sum(timing_of(one, speeds, work).trainer_phases().values()) for one in plans), default=math.inf)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
