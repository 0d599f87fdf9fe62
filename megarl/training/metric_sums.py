"""Adding up what a loss records, over micro-batches and ranks."""

import torch

from megarl.runtime.ranks import RankGroup


class MetricSums:
    """Running totals, over all ranks, of what a loss records for each micro-batch."""

    def __init__(self, names: tuple[str, ...], ranks: RankGroup, reports: bool) -> None:
        self.totals = dict.fromkeys(names, 0.0)
        self.ranks = ranks
        self.reports = reports

    def add(self, records: list[dict[str, torch.Tensor]]) -> None:
        mine = torch.zeros(len(self.totals), dtype=torch.float64)
        if self.reports:
            nothing = next(iter(records[0].values())).new_zeros(())
            by_name = [sum(record.get(name, nothing).double() for record in records) for name in self.totals]
            mine += torch.stack(by_name).cpu()  # type: ignore[arg-type]
        for name, value in zip(self.totals, self.ranks.all_reduce(mine).tolist(), strict=True):
            self.totals[name] += value

    def __getitem__(self, name: str) -> float:
        return self.totals[name]

    def per_token(self, name: str, of: str = "tokens") -> float:
        return self.totals[name] / max(self.totals[of], 1)
