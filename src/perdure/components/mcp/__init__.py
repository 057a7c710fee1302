"""The tools of a Model Context Protocol server."""
