"""The Python code around the runtimes: what it executes, where its time goes, and what it holds."""
