"""The default back end: one SQLite file, with its objects and lock files beside it."""
