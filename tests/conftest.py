import os
import socket

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("kit")

from kit.programs import Folder
from kit.promises import check_store
from kit.server import Server

from perdure import Agent, Limits, Model
from perdure.agent import blocking
from perdure.testing import ScriptedModel

OUTSIDE = {
    *("PERDURE_STORE", "PERDURE_MODEL", "PERDURE_ALLOWED_MODELS", "OLLAMA_HOST"),
    *("ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_AD_TOKEN"),
}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def dead_url():
    """A loopback port of ours on which nothing listens."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}"


@pytest.fixture(autouse=True)
def _sealed(monkeypatch, request, dead_url):
    """No key or setting comes in from outside, and no quick test can reach a real provider."""
    for name in list(os.environ):
        if name in OUTSIDE or name.endswith(("_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
    if not request.node.get_closest_marker("slow"):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HTTPS_PROXY", dead_url)


@pytest.fixture
def store(tmp_path):
    """The path of a store. Whatever a test leaves there must keep promises P2 to P4."""
    return tmp_path / ".perdure" / "perdure.db"


@pytest.fixture
def _agents(store):
    agents = []
    yield agents
    if store.exists():
        blocking.wait(check_store(store, agents))


@pytest.fixture
def make(store, _agents):
    """Build an agent on the test's store, from models or from a script."""

    def make(model, **options):
        first = model[0] if isinstance(model, list) and model else model
        options.setdefault("limits", Limits(backoff_s=0.001))
        chosen = model if isinstance(first, Model) else ScriptedModel(model)
        _agents.append(Agent(chosen, store=store, **options))
        return _agents[-1]

    return make


@pytest.fixture
def serve():
    servers = []

    def serve(script, **options):
        servers.append(Server(script, **options))
        return servers[-1]

    yield serve
    for server in servers:
        server.close()
        assert server.rejected == []


@pytest.fixture
def folder(tmp_path, _agents):
    folder = Folder(tmp_path)
    yield folder
    folder.close()
