"""A Hugging Face hub on the loopback, and the libraries pointed at it and at an empty cache."""

import hashlib
import re
import socket
import threading
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
import pytest
import transformers

from tests.support.servers import serving

API = re.compile(r"/api/(?:models|datasets)/(\w+/\w+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/(resolve)/([^/]+)/(.*)")


class Hub:
    def __init__(self):
        self.commits, self.requests = {}, []  # by repository and revision: the commit, and its files' content
        self.outage = None  # a status, or "silent"
        self.closing = threading.Event()

    def push(self, name, folder, tag="main"):
        """Returns the commit."""
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits |= {(name, revision): (commit, files) for revision in ("main", tag, commit)}
        return commit

    def answer(self, request, body):
        path = unquote(urlsplit(request.path).path)
        self.requests.append(path)
        if self.outage == "silent":
            self.closing.wait()
        if self.outage:
            return self.outage, {"error": "Try again later."}
        found = API.fullmatch(path) or FILE.fullmatch(path)
        if not found or (key := (found[1], found[3] or "main")) not in self.commits:
            return 404, {}, {"X-Error-Code": "RevisionNotFound" if found and found[3] else "RepoNotFound"}
        (commit, files), action, file = self.commits[key], found[2], found[4]
        entries = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        if action == "paths-info":
            wanted = body.get("paths") or parse_qs(request.content.decode())["paths"]
            return 200, [entry for entry in entries if entry["path"] in wanted]
        if action not in ("tree", "resolve"):
            return 200, {"id": found[1], "sha": commit}
        if action == "tree" and (inside := [entry for entry in entries if entry["path"].startswith(file)]):
            return 200, inside
        if file not in files:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
        return 200, files[file], {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}


@contextmanager
def local_hub(cache):
    hub, look_up = Hub(), socket.getaddrinfo

    def only_loopback(host, *args, **options):
        if host != "127.0.0.1":
            pytest.fail(f"it was about to look up {host}")
        return look_up(host, *args, **options)

    with serving(hub.answer) as address, pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        constants = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache / "hub"), "HF_HUB_OFFLINE": False}
        constants |= {"HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}"}
        constants |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in constants.items():
            patch.setattr(huggingface_hub.constants, name, value)
        for api in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
            patch.setattr(api, "endpoint", address)
        config = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": cache / "datasets"}
        config |= {"DOWNLOADED_DATASETS_PATH": cache / "downloads", "HF_UPDATE_DOWNLOAD_COUNTS": False}
        config["USE_PARQUET_EXPORT"] = False  # which is served by another host
        for name, value in config.items():
            patch.setattr(datasets.config, name, value)
        try:
            yield hub
        finally:
            hub.closing.set()
