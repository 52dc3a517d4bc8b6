"""The driver of a trial: it launches runs, follows them and concludes. Imports no torch."""
