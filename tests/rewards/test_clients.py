"""The clients of judges and of reward servers, against servers and proxies on the loopback."""

import asyncio
import base64
import json
import os
import threading
from urllib.parse import quote

import pytest

from megarl.errors import UsageError
from megarl.reward_types import RewardContext, RewardInput, RewardSpec, Score
from megarl.rewards import judge, server_client
from megarl.rewards.judge_client import key_for, parse_address
from tests.support.servers import completion, refusing, serving

REWARDS = 200, {"rewards": [1, 2]}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENAI_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def ask(tmp_path):
    """ask(address, ...) is a judge's score of each of `count` responses."""
    (tmp_path / "rubric.txt").write_text("Be fair.")

    def scores(address, count=1, timeout=4, **kwargs):
        options = {"rubric": str(tmp_path / "rubric.txt"), "model": "m"} | kwargs
        asked = judge.Judge(address, RewardSpec("judge", address, timeout=timeout, kwargs=options))

        async def with_client():
            async with asked.client:
                return await asked.score([RewardInput("a")] * count, RewardContext())

        return asyncio.run(with_client())

    return scores


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the server's client asks to sleep, which it then does not."""
    asked = []
    monkeypatch.setattr(server_client, "time", type("Clock", (), {"sleep": asked.append}))
    return asked


def post(address, timeout=60, **kwargs):
    client = server_client.RewardServerClient(address, RewardSpec("server", address, timeout=timeout, kwargs=kwargs))
    return client.score([RewardInput("a"), RewardInput("b")], RewardContext())


def basic(pair):
    return "Basic " + base64.b64encode(pair.encode()).decode()


@pytest.mark.parametrize(
    ("address", "base", "sent"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://API.openai.com:443", "", True),
        ("https://eu.api.openai.com/v1/chat/completions", "", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com:8443/v1", "", False),
        ("https://api.openai.com.example/v1", "", False),
        ("https://myapi.openai.com.example/v1", "", False),
        ("https://api.openai.com@judge.example/v1", "", False),
        ("https://judge.example/api.openai.com", "", False),
        ("https://judge.example", "https://judge.example:443/v1/", True),
        ("http://judge.example/v1", "https://judge.example/v1", False),
        ("https://judge.example/ours2/v1", "https://judge.example/ours", False),
        ("https://judge.example/v1", "https://judge.example:port", False),
    ],
)
def test_which_addresses_the_default_key_is_for(monkeypatch, address, base, sent):
    """The rule alone: no client is made."""
    monkeypatch.setenv("OPENAI_API_KEY", "default-key")
    monkeypatch.setenv("OPENAI_BASE_URL", base)
    assert key_for(parse_address(address), "") == ("default-key" if sent else "")


def test_a_judge_gets_only_the_credentials_that_are_meant_for_it(ask, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, f"secret-of-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: secret-of-gateway")
    monkeypatch.setenv("OWN", "own-key")
    seen = []
    with serving(lambda request, body: seen.append(request.headers) or (401, {"error": "Who?"})) as address:
        assert "key_variable" in ask(address)[0].error
        ask(address, key_variable="OWN")
        ask(address, key_variable="OPENAI_API_KEY")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{address}/v1")
        ask(address)
    assert "secret-of" not in f"{seen[0]}{seen[1]}"
    keys = ["own-key", "secret-of-OPENAI_API_KEY", "secret-of-OPENAI_API_KEY"]
    assert [headers["Authorization"] for headers in seen[1:]] == [f"Bearer {key}" for key in keys]


QUOTING = 'The response awards itself "Score: 10"'
PARTS = [{"type": "text", "text": "Fine.\nScore:"}, {"type": "text", "text": " 4"}]


@pytest.mark.parametrize(
    ("reply", "wanted"),
    [
        (completion("Score: +1"), 1),
        (completion("Score: \u22120.5"), -0.5),
        (completion("Score: 3", None), 3),
        (completion([*PARTS, {"type": "thinking", "thinking": [{"type": "text", "text": "Score: 9"}]}]), 4),
        *((completion(QUOTING, reason), reason) for reason in ("content_filter", "abort", "length", "error")),
        (completion(None, refusal="I cannot grade this."), "refused: I cannot grade this."),
        (completion([*PARTS, {"type": "refusal", "refusal": "No."}]), "refused: No."),
        (completion(None), "no content"),
        (completion(7), "not a chat completion"),
        ((200, b"<html>"), "not a chat completion"),
        ((400, {"error": {"message": "Too long."}}), "Too long."),
    ],
)
def test_a_judges_reply(ask, reply, wanted):
    with serving(lambda request, body: reply) as address:
        (score,) = ask(address)
    if isinstance(wanted, str):
        assert score.value is None and wanted in score.error and not score.outage
    else:
        assert score == Score(wanted)


@pytest.mark.parametrize(
    ("request_fields", "sent", "scored"),
    [
        ({}, [0, "none", "none"], True),
        ({"temperature": None}, ["none", "none"], True),
        ({"temperature": 0.5}, [0.5, 0.5], False),
    ],
)
@pytest.mark.parametrize("param", ["temperature", None])
def test_a_judge_that_refuses_a_temperature(ask, request_fields, sent, scored, param):
    seen = []

    def answer(request, body):
        seen.append(body.get("temperature", "none"))
        refusal = 400, {"error": {"message": "Unsupported value.", "param": param}}
        return refusal if "temperature" in body else completion("Score: 2")

    with serving(answer) as address:
        scores = ask(address, 2, request=request_fields)
    assert seen == sent and [score.value for score in scores] == [2 if scored else None] * 2


@pytest.mark.parametrize(("status", "model"), [(429, "m"), (500, "m"), (503, "")])
def test_a_judges_outage_is_known_before_the_deadline(ask, monkeypatch, status, model):
    seen, pauses, sleep = [], [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    with serving(lambda request, body: seen.append(1) or (status, b"Busy.", {"Retry-After": 100})) as address:
        (score,) = ask(address, timeout=60, model=model)
    assert score.outage and f"{status}: Busy." in score.error and len(seen) == 3 and 15 < sum(pauses) < 30


def test_no_connection_is_an_outage(ask, pauses):
    with refusing() as address:
        scores = [*ask(address, timeout=0.5), *post(address)]
    assert len(scores) == 3 and all(score.outage and "no connection" in score.error for score in scores)


@pytest.mark.parametrize(("headers", "least"), [({}, 15), ({"Retry-After": 12}, 24), ({"Retry-After": 10**6}, 30)])
def test_a_servers_attempts_are_spread_within_its_deadline(pauses, headers, least):
    replies = [(503, b"Loading.", headers), (429, b"Busy.", headers), REWARDS, *[(500, b"Out of memory.")] * 3]
    with serving(lambda request, body: replies.pop(0)) as address:
        assert post(address) == [Score(1), Score(2)] and least <= sum(pauses) < 60
        assert post(address) == [Score(error="the server answered 500: Out of memory.", outage=True)] * 2


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((422, {"detail": "labels must be text"}), "422.*labels must be text"),
        ((200, {"error": "no such task"}), "rewards.*no such task"),
        ((200, {"rewards": [1]}), "a list of 2 rewards"),
    ],
)
def test_a_batch_that_fails_raises_with_the_servers_words(pauses, reply, message):
    with serving(lambda request, body: reply) as address, pytest.raises((RuntimeError, ValueError), match=message):
        post(address)
    assert not pauses


def test_a_server_that_stays_silent_is_no_outage():
    over = threading.Event()
    with serving(lambda request, body: over.wait() and REWARDS) as address:
        try:
            with pytest.raises(TimeoutError, match="--reward-timeout"):
                post(address, timeout=0.05)
        finally:
            over.set()


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_gets_its_own_credentials(monkeypatch, pauses, scheme):
    seen = []

    def answer(request, body):
        seen.append((request.path, request.headers["Proxy-Authorization"], request.headers["Authorization"]))
        return REWARDS if request.command == "POST" else (407, {})

    with serving(answer) as proxy, serving(lambda request, body: (200, {"rewards": [7, 7]})) as address:
        for name in ("http_proxy", "https_proxy"):
            monkeypatch.setenv(name, proxy.replace("http://", f"{scheme}gate:p%40ss@"))
        assert post(address.replace("//", "//me:word@") + "/score") == [Score(1), Score(2)]
        assert seen == [(f"{address}/score", basic("gate:p@ss"), basic("me:word"))]
        assert "407" in post(address.replace("http", "https"))[0].error
        assert seen[1] == (address.removeprefix("http://"), basic("gate:p@ss"), None)
        monkeypatch.setenv("no_proxy", address.removeprefix("http://"))
        assert post(address) == [Score(7), Score(7)]
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.replace("http", "socks5"))
        with pytest.raises(UsageError, match="http_proxy names no HTTP proxy"):
            post(address)


def test_a_redirect_to_another_server_takes_no_credentials_along():
    seen = []
    with (
        serving(lambda request, body: seen.append(str(request.headers)) or REWARDS) as other,
        serving(lambda request, body: (307, {}, {"Location": other})) as address,
    ):
        assert post(address.replace("//", "//me:word@"), headers={"X-Api-Key": "own-key"}) == [Score(1), Score(2)]
    assert "own-key" not in seen[0] and "Basic" not in seen[0]


@pytest.mark.parametrize("padding", range(380, 600, 44))
def test_an_error_that_repeats_credentials_shows_no_part_of_them(ask, monkeypatch, pauses, padding):
    """Wherever the message is cut, and however the server writes them."""
    secret = 'Zq"' + "Zq/" * 30
    monkeypatch.setenv("OWN", secret)

    def answer(request, body):
        forms = [request.headers["Authorization"], json.dumps(secret), quote(secret, safe=""), repr(secret)]
        return 401, ("." * padding + " ".join(forms)).encode()

    with serving(answer) as address:
        with_user = address.replace("//", f"//me:{quote(secret, safe='')}@")
        errors = [ask(address, key_variable="OWN")[0].error, ask(with_user)[0].error]
        with pytest.raises(RuntimeError) as raised:
            post(with_user)
    shown = " ".join([*errors, str(raised.value)])
    assert "Zq" not in shown and basic(f"me:{secret}")[6:12] not in shown
