name: small
unet: {width: 8, steps: 150, batch_size: 8, lr: 0.02, crop: 64, side: 64, train_items: 512, test_items: 128}
video: {width: 8, steps: 150, batch_size: 8, lr: 0.02, crop: 24, side: 28, train_items: 512, test_items: 256}
