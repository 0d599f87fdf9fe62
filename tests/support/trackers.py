"""Settings under which Weights & Biases talks to one address on the loopback and to nothing else."""

import importlib.util

import pytest

needs_wandb = pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="wandb is not installed")


def wandb_variables(folder, address, mode):
    variables = {f"WANDB_{name}_DIR": str(folder / name) for name in ("CONFIG", "CACHE", "DATA")}
    variables |= {"WANDB_MODE": mode, "WANDB_BASE_URL": address, "WANDB_API_KEY": "f00d" * 10}
    variables["NETRC"] = str(folder / "netrc")
    # By default it also reports its errors to its makers, and may ask a cloud's metadata service about the machine.
    variables |= {"WANDB_ERROR_REPORTING": "false", "WANDB__DISABLE_STATS": "true"}
    return variables | {"WANDB__STATS_COREWEAVE_METADATA_BASE_URL": address}
