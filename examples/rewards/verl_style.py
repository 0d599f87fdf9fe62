"""--reward examples/rewards/verl_style.py:compute_score"""

import re


def compute_score(data_source: str, solution_str: str, ground_truth: object, extra_info: dict | None = None) -> dict:
    numbers = re.findall(r"-?\d+", solution_str.replace(",", ""))
    return {"score": float(numbers[-1:] == [str(ground_truth)]), "answered": bool(numbers)}
