"""The part that decides. It does no I/O: time and random draws reach it as values."""
