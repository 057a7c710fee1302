"""A user's own files, which outlive threads."""
