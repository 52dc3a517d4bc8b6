description: The model as it is written.
