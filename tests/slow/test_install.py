"""Installs as a user would make them, each running a turn outside the checkout."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from kit.server import calls, says

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]
PROGRAM = """
import sys
from perdure import Agent, Model

def lookup(key: str) -> str:
    return f"record {key}"

model = Model("openai-chat:gpt-4o", base_url=sys.argv[1])
print(Agent(model, tools=[lookup]).run_sync("What is in k7?", thread="t").output)
"""


def run(*command, cwd, **options):
    return subprocess.run(command, cwd=cwd, text=True, capture_output=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_turn(tmp_path, serve, source):
    requirement = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT, cwd=tmp_path, check=True)
        (requirement,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    tools = tmp_path / "env" / "bin"
    pins = CHECKOUT / "constraints.txt"
    run(tools / "pip", "install", "-c", pins, requirement, cwd=tmp_path, check=True)
    (package,) = (tmp_path / "env").glob("lib/*/site-packages/perdure")
    assert (package / "py.typed").exists() and list(package.rglob("*.jinja"))

    server = serve([calls(("c", "lookup", {"key": "k7"})), says("It holds 42.")])
    assert run(tools / "python", "-c", PROGRAM, server.url, cwd=tmp_path).stdout == "It holds 42.\n"
    assert json.loads(run(tools / "perdure", "verify", "--json", cwd=tmp_path).stdout)["ok"]
    no_extra = run(tools / "perdure", "run", "hi", "--model", "local:default", cwd=tmp_path)
    assert (no_extra.returncode, '".[local]"' in no_extra.stderr) == (1, True)
