"""Each observer hears the tap's events for one purpose, and knows nothing of the others."""
