"""A small MCP server that keeps notes in a file. mcp_client.py starts it."""

import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

NOTES = Path(sys.argv[1])
server = MCPServer("notes")


def saved() -> list[str]:
    return NOTES.read_text(encoding="utf-8").splitlines() if NOTES.exists() else []


# The hint lets Perdure run it again after a crash, so it must not save a note twice.
@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def add(text: str) -> str:
    """Save a note."""
    if (note := " ".join(text.split())) not in saved():
        with NOTES.open("a", encoding="utf-8") as file:
            print(note, file=file)
    return "Saved."


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def find(word: str = "") -> str:
    """The notes that hold a word, or all of them."""
    return "\n".join(note for note in saved() if word.lower() in note.lower()) or "No such note."


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def clear() -> str:
    """Delete every note."""
    NOTES.unlink(missing_ok=True)
    return "Deleted."


if __name__ == "__main__":
    server.run()
