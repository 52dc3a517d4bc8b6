"""Keeping MLflow from contacting anything but the user's own store."""

import os


def turn_off_telemetry() -> None:
    """Call it before MLflow is imported, here or in a process that we start."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
