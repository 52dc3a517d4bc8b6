name: synthetic
side: ${size.${task.name}.side}
train_items: ${size.${task.name}.train_items}
test_items: ${size.${task.name}.test_items}
