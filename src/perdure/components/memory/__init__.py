"""Memory: what an agent knows of a user across threads, with the words it came from."""
