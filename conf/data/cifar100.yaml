name: cifar100 # colour images of 32x32 pixels, in 100 classes
