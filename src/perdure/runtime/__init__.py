"""The only code that runs effects: it asks the core what is owed, and does it."""
