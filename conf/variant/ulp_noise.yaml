description: A control, with the initial weights moved by one unit in the last place.
train:
  ulp_noise: true
