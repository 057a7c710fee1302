"""Read-only SQL over files, databases and earlier results, on DuckDB."""
