"""From traces and trials to verdicts. Every function here is pure: none reads a clock, a file or a runtime."""
