# Chosen by model._target_=my.Net, so that the built-in networks' arguments are left out.
_target_: null
