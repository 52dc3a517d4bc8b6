"""Running the user's own script or function, unedited, with the rewrites in force."""
