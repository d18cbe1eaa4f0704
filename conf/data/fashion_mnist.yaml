name: fashion_mnist # grey images of clothes, in MNIST's size
