# Muon for the hidden matrices and convolutions, and AdamW for the embeddings, the head and the vectors.
name: muon
lr: 0.02 # Muon's peak learning rate
weight_decay: 0.0 # Muon's decoupled decay: each step takes lr * weight_decay of the weight
momentum: 0.95 # decay of the gradient's mean
nesterov: true # Nesterov's form of momentum
adjust_lr_fn: original # how a matrix's shape scales lr: original, or match_rms_adamw for rates that suit AdamW
bf16: null # orthogonalise in bf16 (true) or in fp32 (false); null is bf16 on a GPU that is built for it
flatten: auto # true takes every tensor of three axes for a kernel; auto only those of convolutions, and the others for stacks of matrices
head: null # patterns for the layers that get AdamW as the head; null is the model's last matrix
adamw_lr: 0.002 # AdamW's peak learning rate
embedding_lr: null # AdamW's peak rate for embeddings that are not tied to the head; null is adamw_lr
adamw_weight_decay: 0.0 # AdamW's decoupled weight decay
beta1: 0.9 # AdamW's decay of the gradient's mean
beta2: 0.95 # AdamW's decay of the gradient's mean square
eps: 1.0e-8 # what AdamW adds to the root of the mean square
