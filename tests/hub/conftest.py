import shutil

import pytest
from huggingface_hub import constants, set_client_factory
from huggingface_hub.utils import _http

from tests import tiny
from tests.cli.conftest import command, encoder, write  # noqa: F401
from tests.hub.server import Hub

# Version 1 of the client is built on httpx, and version 2 on httpx2.
httpx = getattr(_http, "httpx2", None) or _http.httpx


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A server on loopback, which is all that the client can reach. `hub.log_in(name)` gives a user and a new cache."""
    server = Hub()

    def only_the_server(request):
        if not str(request.url).startswith(f"{server.url}/"):
            pytest.fail(f"A test tried to reach {request.url}")

    def log_in(user):
        monkeypatch.setenv("HF_TOKEN", f"hf_{user}" if user else "")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / f"cache-{user}"))
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / f"assets-{user}"))

    hooks = {"request": [only_the_server, _http.hf_request_event_hook]}
    set_client_factory(lambda: httpx.Client(event_hooks=hooks, trust_env=False, verify=False))
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    # These clients were made before the endpoint was known.
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    server.log_in = log_in
    log_in("ann")
    yield server
    set_client_factory(_http.default_client_factory)
    server.shutdown()
    server.server_close()


@pytest.fixture
def folder(first_task, tmp_path):
    return shutil.copytree(first_task, tmp_path / "first")


@pytest.fixture
def push(hub, command, folder):  # noqa: F811
    """Runs `hf-incremental push`, by default of the first task to ann/intents."""
    return lambda *flags, model=folder, repo="ann/intents": command("push", "--model", model, "--repo", repo, *flags)


@pytest.fixture
def pushed(hub, push):
    assert push().status == 0
    return hub.repos["ann/intents"]


@pytest.fixture
def learn(make_trainer):
    """A trainer that has taught the model in `source` these topics, and would push to ann/intents."""

    def run(source, topics=tiny.SECOND, config=None, **args):
        trainer = make_trainer(
            tiny.load(source), tiny.rows(topics, 8), config, **{"hub_model_id": "ann/intents"} | args
        )
        trainer.train()
        return trainer

    return run
