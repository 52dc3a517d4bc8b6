"""Launchers, the jobs that they start, and the processes in which runs happen."""
