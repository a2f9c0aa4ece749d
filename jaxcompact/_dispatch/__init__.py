"""Decides which backend serves a call, from the user's options and the backends' answers."""
