"""From files that people already have to a table of text, with no regard to what it holds."""
