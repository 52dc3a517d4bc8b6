"""What runs in each process of the user's command. Only `joining` may be imported without torch."""
