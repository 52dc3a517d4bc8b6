"""Keeping MLflow and the runtimes from contacting anything but the user's own store."""

import os


def turn_off_telemetry() -> None:
    """Call it before they are imported, here or in a process that we start."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
