-- Format 5: an index of each user's unfinished logs. A released migration is never edited.

CREATE INDEX logs_unfinished ON logs (owner, kind) WHERE due_ms IS NOT NULL OR status != 'idle';
