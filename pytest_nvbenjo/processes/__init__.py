"""Timing targets and jobs that run in a child process."""
