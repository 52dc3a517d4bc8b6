"""What runs in the launcher's processes. Never imports MLflow."""
