"""Helpers for arrays, their types and their shardings, which every other layer uses."""
