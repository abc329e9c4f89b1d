"""The pytest plugin: translates hooks and fixtures into calls of the runner and the store."""
