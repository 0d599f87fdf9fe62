"""A run with a credential in every place that takes one, and every byte that it leaves."""

import base64
import contextlib
import json
import os
import re
import struct
import sys
import zipfile
import zlib
from urllib.parse import quote, unquote_to_bytes

from tests.support.commands import command
from tests.support.servers import completion, serving
from tests.support.trackers import needs_wandb, wandb_variables

MARK = b"SECRET"
BLOCK = 32768
MINE = """
def mine(solution_str, api_key):
    if len(solution_str) % 3 == 0:
        raise ValueError(f"{api_key!r} was refused")
    return 1
"""


def wandb_records(content):
    """The records of wandb's log, end to end. The file cuts them at each block, and gives each piece a header."""
    at, pieces = 7, []
    while at + 7 <= len(content):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        (length,) = struct.unpack_from("<H", content, at + 4)
        pieces.append(content[at + 7 : at + 7 + length])
        at += 7 + length
    return b"".join(pieces)


def contents(path):
    """A file's bytes, and what unpacking them gives."""
    yield (content := path.read_bytes())
    if path.suffix == ".wandb":
        yield (content := wandb_records(content))
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
    for start in re.finditer(rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]", content):  # gzip and zlib, anywhere
        with contextlib.suppress(zlib.error):
            yield zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content[start.start() :])


def holds(content, text):
    """As it is, percent-encoded, in hex, in UTF-16, or in base64 at any offset."""
    forms = [text, text.hex().encode(), text.decode().encode("utf-16-le")]
    forms += [
        base64.b64encode(b"." * shift + text)[(0, 2, 3)[shift] : (len(text) + shift) * 4 // 3] for shift in range(3)
    ]
    return any(form in content for form in forms) or text in unquote_to_bytes(content)


def files_with(text, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if any(holds(content, text) for content in contents(path))]


@needs_wandb
def test_no_byte_of_the_run_folder_holds_a_credential(job, tmp_path):
    (tmp_path / "rubric.txt").write_text("Be fair.")
    (tmp_path / "mine.py").write_text(MINE)
    requests, out = [], tmp_path / "run"

    def secret(place):
        return f'{place}-SECRET/"+@ x'

    def answer(request, body):
        """Each fails at times, repeating all that it was sent. The server does so for good at the second step."""
        requests.append(sent := f"{request.path} {dict(request.headers)} {body.get('user_token')}")
        if "/v1/" in request.path:
            return completion("Score: 1") if len(requests) % 5 else (401, {"error": sent})
        if sum("/score" in one for one in requests) > 1:
            return 403, {"error": sent}
        return 200, {"rewards": list(range(len(body["query"])))}

    with serving(answer) as address, serving(answer) as proxy:

        def with_user(url, place):
            return url.replace("//", f"//me:{quote(secret(place), safe='')}@")

        judge = {"rubric": str(tmp_path / "rubric.txt"), "model": "m"}
        rewards = [f"{with_user(address, 'server')}/score?token={quote(secret('query'))}"]
        rewards += [f"judge:{with_user(address, 'judge')}/v1?key={quote(secret('key'))}"]
        rewards += [f"judge:{address}/v1", f"judge:{address}/own/v1", f"{tmp_path}/mine.py:mine"]
        kwargs = {"server": {"headers": {"X-Api-Key": secret("header")}}, "mine": {"api_key": secret("argument")}}
        kwargs |= {"judge_2": judge, "judge_3": judge | {"request": {"user_token": secret("request")}}}
        kwargs["judge_4"] = judge | {"key_variable": "OWN_KEY"}
        settings = job(reward_kwargs=kwargs, engine_options={"hf_token": secret("engine")}, save_every=1)
        settings |= {"chat_template_kwargs": {"api_key": secret("template")}, "wandb_project": "public-name"}
        settings |= {"max_reward_failures": 1, "reward_workers": 1, "eval_data": settings["data"], "steps": 1}
        del settings["reward"], settings["save_rollouts"]
        words = ["train", "--tensorboard", "--save-rollouts", "--reward", *rewards]
        for name, value in settings.items():
            words += [f"--{name.replace('_', '-')}", value if isinstance(value, str) else json.dumps(value)]
        variables = wandb_variables(tmp_path, address, "offline") | {"WANDB_API_KEY": "SECRET" + "0" * 34}
        variables |= {"OPENAI_API_KEY": secret("openai"), "OPENAI_BASE_URL": f"{address}/v1", "HF_TOKEN": secret("hub")}
        variables |= {"OWN_KEY": secret("own"), "http_proxy": with_user(proxy, "proxy"), "no_proxy": "", "NO_PROXY": ""}

        def as_from_a_shell():
            sys.argv = ["megarl", *words]
            os.environ.update(variables)

        code, output = command(*words, before=as_from_a_shell)
    assert code == 0 and command("report", out)[0] == 0, output
    sent = " ".join(requests).encode()
    for place in ("server", "query", "judge", "key", "header", "request", "openai", "own", "proxy"):
        assert holds(sent, f"{place}-SECRET".encode()), place
    assert all(f"The reward {name} failed" in output for name in ("server", "judge_2", "judge_3", "judge_4", "mine"))
    assert ".wandb" in [path.suffix for path in files_with(b"public-name", out)], "the search sees into wandb's log"
    assert files_with(b"reward/mean", out / "tensorboard")
    assert not files_with(MARK, out)
    assert not holds(output.encode(), MARK), output
