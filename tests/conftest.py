import asyncio
import math
import os
import signal
import socket
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("kit")

from kit.postgres import cluster, fresh_schema  # noqa: F401
from kit.programs import Folder
from kit.promises import check_store
from kit.s3 import schema_with_s3, seaweed  # noqa: F401
from kit.server import Server
from kit.speed import freeze_collected, keep_files_in_memory
from kit.stores import exists

import perdure
from perdure import Agent, Limits, Model
from perdure.runtime import blocking
from perdure.testing import ScriptedModel

OUTSIDE = {
    *("PERDURE_STORE", "PERDURE_MODEL", "PERDURE_ALLOWED_MODELS", "OLLAMA_HOST"),
    *("ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_AD_TOKEN"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"),
}
# The clouds' libraries ask no metadata server, and read no sign-in of the developer's.
NO_CLOUD_SIGN_IN = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    "CLOUDSDK_CONFIG": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
}
os.environ["NO_GCE_CHECK"] = "true"  # google-auth reads it when it is imported

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--store",
        choices=("sqlite", "postgres", "s3"),
        default="sqlite",
        help="The database of the `store` fixture. With any but sqlite, no other test is run.",
    )
    parser.addoption("--cases", type=int, help="Run at most this many cases of each test.")


@pytest.hookimpl(tryfirst=True)  # before pytest reads --basetemp
def pytest_configure(config):
    keep_files_in_memory(config)
    config.addinivalue_line("markers", "sqlite: about SQLite's files, so run with no other store")
    # A shell's background job ignores Ctrl-C, and so would each process that a test starts.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(trylast=True)  # after -m and -k
def pytest_collection_modifyitems(config, items):
    left, cases = set(), defaultdict(list)
    if config.getoption("store") != "sqlite":
        left = {i for i in items if "store" not in i.fixturenames or i.get_closest_marker("sqlite")}
    if most := config.getoption("cases"):
        for item in items:
            cases[item.nodeid.partition("[")[0]].append(item)
        for own in cases.values():
            left |= set(own) - set(own[:: math.ceil(len(own) / most)])
    config.hook.pytest_deselected(items=list(left))
    items[:] = [item for item in items if item not in left]


def pytest_collection_finish():
    freeze_collected()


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
        is_of_cloud = name.startswith(("AWS_", "AZURE_", "GOOGLE_CLOUD_"))
        if name in OUTSIDE or name.endswith(("_API_KEY", "_BASE_URL")) or is_of_cloud:
            monkeypatch.delenv(name)
    for name, value in NO_CLOUD_SIGN_IN.items():
        monkeypatch.setenv(name, value)
    if not request.node.get_closest_marker("slow"):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HTTPS_PROXY", dead_url)


@pytest.fixture
def store(tmp_path, request, monkeypatch, _sealed):
    """A store's path or URL. Whatever a test leaves there must keep promises P2 to P4."""
    if (kind := request.config.getoption("store")) == "sqlite":
        return tmp_path / ".perdure" / "perdure.db"
    monkeypatch.chdir(tmp_path)  # for caches, which are otherwise beside the file
    url = request.getfixturevalue("schema_with_s3" if kind == "s3" else "fresh_schema")
    monkeypatch.setenv("PERDURE_STORE", url)
    return url


@pytest.fixture
def _agents(store):
    agents = []
    yield agents
    if exists(store):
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
def db(store, _agents):
    """The test's store, as `perdure.open` gives it."""
    with perdure.open(store) as opened:
        yield opened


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
def folder(tmp_path, store, _agents):
    folder = Folder(tmp_path, store)
    yield folder
    folder.close()


@pytest.fixture
async def host(make):
    """`await host(script, tools=...)` serves an agent. `app` holds the options of `App`."""
    from kit.web import running

    done, tasks = asyncio.Event(), []

    async def host(model, app=None, **options):
        started = asyncio.get_running_loop().create_future()

        async def hold():
            async with running(make(model, **options), **app or {}) as site:
                started.set_result(site)
                await done.wait()

        tasks.append(asyncio.create_task(hold()))
        await asyncio.wait([started, tasks[-1]], return_when=asyncio.FIRST_COMPLETED)
        return await (started if started.done() else tasks[-1])

    yield host
    done.set()
    await asyncio.gather(*tasks)
