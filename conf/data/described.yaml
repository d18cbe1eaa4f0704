name: described # generated arguments without targets, for a model that gives its own loss
size: 24 # the number of training samples
test_size: 24 # test samples, drawn afresh
inputs: [{kind: feature, shape: [40]}] # a {kind, shape, dtype, limit} for each argument, the shape of one sample
