"""The one timing loop, and the memory passes beside it."""
