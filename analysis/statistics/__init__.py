"""From scores to a verdict. Needs numpy and scipy, and no torch."""
