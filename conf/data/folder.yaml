name: folder
root: null
images: null        # the image folders' name, where it is not a usual one
masks: null         # the same for masks
ignore_index: null  # the mask value, or [r,g,b] colour, that marks void
max_side: 512       # larger images are scaled down to this
side: ${size.${task.name}.side}  # videos are scaled to this
test_fraction: 0.2  # held out where the folder has no split of its own
