"""Features that an agent can mount: `Agent(..., components=[Memory()])`."""

from perdure.components.budget import Budget
from perdure.components.compaction.component import Compaction
from perdure.components.delegate import Delegate
from perdure.components.files.component import Files
from perdure.components.mcp.component import MCP
from perdure.components.memory.component import Memory
from perdure.components.output.component import Output
from perdure.components.project_context import Context
from perdure.components.skills.component import Skills
from perdure.components.sql.component import SQL
from perdure.components.stories.component import Stories
from perdure.components.suggestions import Suggestions
from perdure.components.titles import Titles

__all__ = [
    "MCP",
    "SQL",
    "Budget",
    "Compaction",
    "Context",
    "Delegate",
    "Files",
    "Memory",
    "Output",
    "Skills",
    "Stories",
    "Suggestions",
    "Titles",
]
