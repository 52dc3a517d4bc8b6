"""MLflow, as a view of the result files. The driver is its only writer."""
