"""Features that an agent can mount: `Agent(..., components=[Memory()])`."""

from perdure.components.budget import Budget
from perdure.components.compaction.component import Compaction
from perdure.components.delegate import Delegate
from perdure.components.mcp.component import MCP
from perdure.components.memory.component import Memory
from perdure.components.output.component import Output

__all__ = ["MCP", "Budget", "Compaction", "Delegate", "Memory", "Output"]
