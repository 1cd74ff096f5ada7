profile: bench
image_size: 32
sweep: [vgg16_224, resnet50_224, vgg16_32, resnet32_32]
sweep_batches: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]
timed_runs: 20
deadline: 7200
