name: cifar10 # colour images of 32x32 pixels, in 10 classes
