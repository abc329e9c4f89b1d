"""The machine: its identity, its load, its GPUs and its native memory."""
