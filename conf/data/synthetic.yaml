name: synthetic # random patterns under noise
size: 1024 # the number of training images
test_size: 256 # the number of test images
shape: [3, 16, 16] # channels, height, width
classes: 10 # the number of classes
