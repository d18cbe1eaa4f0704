name: folder # your images, in a folder for each class
path: null # holds <class>/*.png, or train/<class>/*.png with val/ and test/ if you have them
shape: [3, 32, 32] # channels (1 or 3), height and width, to which every image is resized
test_fraction: null # the share that is held out for testing; null is 0.2, unless there is a test/
preparation: auto # legacy reads, prepares and splits the data as runs of formats 1 and 2 did; auto is that only for them
