name: synthetic # random patterns under noise
size: 1024 # training images
test_size: 256 # test images
shape: [3, 16, 16] # channels, height, width
classes: 10 # how many
