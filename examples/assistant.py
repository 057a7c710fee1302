"""The agent that `make run` talks to. It reads files in the working folder, and remembers you."""

from pathlib import Path

from examples.models import choose_model
from perdure import Agent, Model, ToolError
from perdure.components import Memory

ROOT = Path.cwd().resolve()
MAX_FILE_BYTES = 10_000_000


def visible(path: str) -> Path:
    """A path under the working folder. Hidden files, such as .env, are kept from the model."""
    resolved = (ROOT / path).resolve()
    inside = resolved.is_relative_to(ROOT)
    if not inside or any(part.startswith(".") for part in resolved.relative_to(ROOT).parts):
        raise ToolError(f"{path} is hidden, or outside the working folder. Give a relative path.")
    if not resolved.exists():
        raise ToolError(f"There is no {path}.")
    return resolved


def read_file(path: str) -> str:
    """Read a text file.

    Args:
        path: The file's name, relative to the working folder.
    """
    file = visible(path)
    if not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
        raise ToolError(f"{path} is not a file of at most 10 MB.")
    return file.read_text(encoding="utf-8", errors="replace")


def list_files(folder: str = ".") -> list[str]:
    """List the files in a folder."""
    return sorted(item.name for item in visible(folder).iterdir() if item.name[0] != ".")


model = choose_model()
# A small model quotes earlier messages in place of the new one, invents memories when it samples,
# and does better with few tools.
memory = (
    Memory(model=Model(model, temperature=0), max_messages=1, offer_tools=False)
    if model.startswith("local:")
    else Memory()
)
agent = Agent(
    model,
    name="assistant",
    instructions="You are a helpful assistant. Be brief.",
    tools=[read_file, list_files],
    components=[memory],
)
