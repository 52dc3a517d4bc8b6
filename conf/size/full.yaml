name: full
unet: {width: 32, steps: 1000, batch_size: 16, lr: 0.005, crop: 256, side: 256, train_items: 1024, test_items: 128}
video: {width: 32, steps: 1000, batch_size: 8, lr: 0.005, crop: 256, side: 256, train_items: 384, test_items: 128}
