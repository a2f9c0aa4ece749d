"""`install`, and the commands that call it."""
