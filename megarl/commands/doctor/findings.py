"""What the doctor has found so far. Rank 0 keeps it in a file, so that it outlives a job that crashes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from megarl.checkpoint.run_folder import write_atomically


@dataclass
class Findings:
    passed: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layout: dict[str, int] = field(default_factory=dict)
    job: dict[str, Any] = field(default_factory=dict)  # the tiny model's `family`, and the `features` in use
    installation: dict[str, str] = field(default_factory=dict)
    errors: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # [dtype][check]: worst and limit
    rates: dict[str, float] = field(default_factory=dict)  # runtime/microbenchmarks.py has the units
    memory_gib: dict[str, dict[str, float]] = field(default_factory=dict)  # planned and measured
    seconds: float = 0.0

    @classmethod
    def read(cls, path: Path) -> "Findings":
        return cls(**json.loads(path.read_text()))

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self), indent=1) + "\n")

    def text(self) -> str:
        from megarl.runtime.microbenchmarks import unit

        rows: list[tuple[str, Any]] = [*self.installation.items()]
        rows.append(("Layout", ", ".join(f"{name} {size}" for name, size in self.layout.items())))
        if self.job:
            rows.append(("Job", ", ".join([f"a tiny {self.job['family']}", *self.job["features"]])))
        for dtype, checks in self.errors.items():
            rows.append((f"\nErrors in {dtype}", "worst (limit)"))
            rows += [(f"  {name}", f"{one['worst']:.1e} ({one['limit']:g})") for name, one in checks.items()]
        if self.rates:
            rows.append(("\nRates", "of the slowest rank"))
        rows += [(f"  {n}", f"{rate:.3g} {unit(n)}") for n, rate in self.rates.items()]
        if self.memory_gib:
            rows.append(("\nMemory, GiB", "planned, measured"))
        rows += [(f"  {n}", f"{one['planned']:.2f}, {one['measured']:.2f}") for n, one in self.memory_gib.items()]
        return "\n".join(f"{name:{28 + name.count(chr(10))}}{value}" for name, value in rows)
