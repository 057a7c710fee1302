"""Compaction: keeping a conversation inside its window, and destroying nothing."""
