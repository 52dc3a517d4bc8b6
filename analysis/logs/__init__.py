"""Reading a score from what a program printed, for a trial and for `compare`."""
