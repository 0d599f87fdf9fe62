import pytest

from megarl.config import credentials
from megarl.environments.agent_command import run_command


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


@pytest.mark.parametrize(
    "command",
    [
        "SEARCH_TOKEN=SECRET agent --api-key SECRET --password='SECRET' --max-tokens 5",
        'agent --api-key "$OPENAI_API_KEY" --token $KEY --auth --fast && other --key SECRET; echo',
        "cd x;TOKEN=SECRET docker run --env A_KEY='SECRET' --env=B_KEY=SECRET -e 'C_KEY=SECRET' -H 'X-Api-Key: SECRET'",
        ["apptainer", "exec", "--env", "SEARCH_TOKEN=SECRET", "image", "--header", "X-Api-Key: SECRET"],
        ["env", "SEARCH_TOKEN=SECRET", "agent", "--api-key", "SECRET", "--max-tokens", "5"],
    ],
)
def test_an_agents_command_is_stored_without_its_credentials(command):
    settings = {"agent_command": command}
    assert repr(credentials.stored(settings)) == repr(settings).replace("SECRET", "<hidden>")
    assert credentials.censor_for(settings)("bad key SECRET") == "bad key <hidden>"


def test_a_command_that_prints_its_credential_keeps_it_out_of_the_log(tmp_path, capfd):
    command = "API_KEY=abcd1234; printf 'key abcd'; sleep 0.1; echo 1234; printf $API_KEY"
    run_command(command, {"prompt": ""}, 0, str(tmp_path), list(credentials.secrets_in({"agent_command": command})))
    assert capfd.readouterr().out == "key <hidden>\n<hidden>"
