"""The record of every run and trial: small versioned files, and MLflow as their view."""
