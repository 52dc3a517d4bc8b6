"""From a command line to a typed plan. Imports no torch."""
