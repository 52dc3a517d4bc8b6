"""The built-in networks and op rewrites: ordinary PyTorch that knows nothing about trials."""
