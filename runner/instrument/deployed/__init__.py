"""Watching a script that calls another runtime itself. It needs no torch."""
