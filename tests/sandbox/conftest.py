import os

import pytest

from megarl.sandbox import launchers

IMAGE = os.environ.get("MEGARL_TEST_APPTAINER_IMAGE")
KINDS = ["bubblewrap", *["in a user namespace"] * launchers._is_root(), *["apptainer"] * bool(IMAGE)]


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    """Each way in which a sandbox can start here. Root has one of its own, and is also made to take a user's."""
    monkeypatch.setenv("MEGARL_SANDBOX", f"apptainer:{IMAGE}" if request.param == "apptainer" else "bubblewrap")
    if request.param == "in a user namespace":
        monkeypatch.setattr(launchers, "_is_root", lambda: False)
    launchers._bubblewrap.cache_clear()
    yield request.param
    launchers._bubblewrap.cache_clear()
