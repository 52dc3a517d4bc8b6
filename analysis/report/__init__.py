"""Findings as text, tables, plots and a page."""
