"""The face that users hold."""
