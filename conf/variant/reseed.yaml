description: A control, with the baseline on other random streams.
train:
  stream: 1
