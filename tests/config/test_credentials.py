import pytest

from megarl.config import credentials


@pytest.mark.parametrize(
    ("address", "stored"),
    [
        ("http://me:SECRET@host:80/score", "http://<hidden>@host:80/score"),
        ("http://me:SEC/RET@host/score", "http://<hidden>@host/score"),
        ("http://me:SEC#RET@host/score", "http://<hidden>@host/score"),
        ("http://me:SEC[RET@host/score", "http://<hidden>@host/score"),
        ("judge:http://host/v1?mode=fast&t=SECRET#SECRET", "judge:http://host/v1?mode=fast&t=<hidden>#<hidden>"),
        ("http://host:80/@me/score?mode=fast", "http://host:80/@me/score?mode=fast"),
    ],
)
def test_an_address_is_stored_without_its_credentials(address, stored):
    assert credentials.stored({"reward": [address]}) == {"reward": [stored]}
    assert credentials.shown(f"--reward ['{address}']") == f"--reward ['{stored}']"
