"""Reading a run's score from what it printed, wrote or returned. Imports no torch."""
