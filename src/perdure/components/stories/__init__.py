"""Stories: versioned Markdown reports, with tables and charts bound to query results."""
