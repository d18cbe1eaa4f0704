name: mnist # handwritten digits of 28x28 pixels
