"""The replacements that the built-in variants name.

A function takes the arguments of the op that it replaces, and returns `NotImplemented` for a call
that it leaves alone. A module rewrite takes the old module and returns the new one.
"""
