profile: bench
lr: 0.0001
width: 1.0
classes: 1000
image_size: 224
batch_size: 64
min_top1: 0.0  # a few steps, for timing
deadline: 7200
