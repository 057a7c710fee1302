"""Format 5 finds a user's unfinished logs by an index. A released migration is never edited."""

STATEMENTS = (
    "CREATE INDEX logs_unfinished ON logs (owner, kind) "
    "WHERE due_ms IS NOT NULL OR status != 'idle'",
)
