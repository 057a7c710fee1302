"""A project folder: its settings, its context and the agent that they describe."""
