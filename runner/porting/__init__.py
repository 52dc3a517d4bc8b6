"""`port`: choosing replacements for a target, and writing the rewritten model."""
