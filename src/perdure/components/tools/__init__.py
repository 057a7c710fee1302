"""Tools: plain functions that the model can call."""
