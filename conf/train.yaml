# Later entries win over earlier ones, and the command line over all.
defaults:
  - command_line # first, so that an experiment can change Hydra's settings too
  - _self_
  - data: spirals
  - optimizer: sgd
  - precision: fp32
  - accelerator: auto
  - launcher: local
  - engine: auto
  - logger: none
  - model: mlp # after data and optimizer, since a model chooses its own
  - optional recipe: ${model}_${data} # length, batch, schedule and ensemble size
  - optional rates: ${model}_${data}_${optimizer} # so that no rate leaks into another optimizer
  - optional rates@_global_: ${experiment}_${optimizer} # an experiment's own, likewise
  - schedule: null # the recipe's, unless one is named
  - search: null
  - experiment: null
  - optional tuned: ${experiment}_${precision} # so that an experiment runs in any precision

seed: 0 # seeds the initial weights, sample order, augmentation and dropout
output_dir: ${new_folder:outputs} # the run folder, which a requeued SLURM job finds again; in a sweep, the parent of 0/, 1/, ...
allow_changed_code: false # true goes on with a run, a sweep or a verdict although its code has been edited
metric: auto # accuracy, loss, auc, f1 or custom, to choose the best weights, rank jobs and give a verdict; auto is custom_metric, else accuracy, else loss, and in a verdict the loss
task: auto # classification, binary (one logit), regression, language or custom (labels as they are); auto follows from the labels
normalize_images: auto # data, or [means, deviations] for pixels from 0 to 1; auto is that of pretrained weights, or else the data's

model:
  freeze: null # patterns for the layers and parameters that do not train
  init_from: null # a run folder or a safetensors file to take the initial weights from
  allow_random: auto # true lets weights stay random that a pretrained model or init_from lacks, or that freeze keeps in a timm model

optimizer:
  groups: null # a list of {match, lr_scale, weight_decay}, by the names of layers and parameters; the last match wins

data:
  root: null # the folder for downloads and caches; null is $LOCKSTEP_DATA, or else ~/.cache/lockstep
  download: true # false forbids fetching
  seed: 0 # seeds generated data, splits and folds
  val_fraction: 0.0 # the share of the training data that is held out for validation
  duplicates: auto # auto scores no sample that a model has trained on, nor a copy of one; ignore looks for none
  crop: 0 # pad images with this many black pixels and crop them back at random
  flip: false # true mirrors half of the images left to right; alternating mirrors each in every second epoch
  mixup: 0.0 # mixup's alpha; 0 is off
  shrink_until: 0.0 # the first share of train.epochs, rounded down, that trains on smaller images; 0 is off
  shrink: 0.75 # what multiplies the sides of the images in those epochs

loss: # further keys, added with +loss.KEY=VALUE, are its arguments
  _target_: null # a class or function of (outputs, targets) to train on; null is cross-entropy, or the squared error
  file: null # the path of its module, where its name does not find it

objective: # further keys, added with +objective.KEY=VALUE, are its arguments
  _target_: null # a function of (model, batch) that gives the loss, its sum and count, or a dict with loss and other numbers
  file: null # the path of its module, where its name does not find it

custom_metric: # further keys, added with +custom_metric.KEY=VALUE, are its arguments
  _target_: null # a function of (answers, targets) for a whole split, or one of sklearn.metrics
  file: null # the path of its module, where its name does not find it
  better: null # whether higher or lower is better

schedule: # with schedule=custom, further keys, added with +schedule.KEY=VALUE, are the scheduler's arguments
  name: constant # constant; cosine, linear or trapezoid, which end at zero; or custom
  _target_: null # a torch scheduler for schedule=custom, or a function of the optimizer that gives one
  file: null # the path of its module, where its name does not find it
  every: auto # step or epoch, after which it is stepped; auto is step if the name of an argument counts steps
  cooldown: null # the last share of the run, over which a trapezoid falls; null is 0.2
  warmup_steps: 0 # steps over which the rate first rises to optimizer.lr
  warmup: linear # linear or log: the shape of that rise

train:
  epochs: 10 # the length, which the schedule spans
  max_steps: null # stop after this step, without changing the schedule; 0 saves the initial weights
  patience: null # stop after this many validations without a better one
  restore_best: auto # true makes the best weights on the validation split the run's result, false the last; auto is true with patience
  batch_size: 64 # samples per update, over all ranks and micro-batches
  drop_last: false # leave out the short last batch of each epoch
  accumulate: 1 # micro-batches per update, on each rank or replica
  clip_norm: null # clip the norm of all gradients together to this
  label_smoothing: 0.0 # the share of each label that is spread over all classes
  class_weights: null # the classes' weights in the training loss: balanced, or a list with one for each class
  ema: null # decay of a moving average of the weights, which is then what is scored and saved
  min_accuracy: null # the run fails if its final test accuracy, from 0 to 1, is lower
  eval_batch_size: 1000 # samples per forward pass in evaluation; where that could change the score, it is the size of a training pass
  eval_every: auto # steps between evaluations; null is whole epochs of at least 500 steps, and auto is that or, in a short run, more often
  checkpoint_every: 1000 # steps between checkpoints
  checkpoint_minutes: 10.0 # also save when this long has passed since the last checkpoint; null is off
  log_every: auto # steps between logged points; auto is 100, or fewer where that would log under 30 points
  compile: auto # whether to use torch.compile: auto, true or false
  deterministic: false # true trades speed for the same bits in every run on a GPU; a CPU gives them anyway
  sync_batchnorm: auto # BatchNorm normalises over the samples of all ranks; false is over each rank's own
  split_loss: auto # true trains on micro-batches and ranks even if the loss does not add up from them; auto stops then
  allow_side_effects: false # true accepts an objective that changes a variable, such as a count on which no result depends
  fp32_weights: auto # weights that the model's constructor leaves in 16 bits become fp32; false keeps them
  frozen_dropout: auto # the frozen parts of a model that comes in evaluation mode have their dropout; false leaves it off

ensemble:
  size: 1 # models trained at once
  sampling: shuffle # how the members get their samples: shared, shuffle, bootstrap or kfold
  member: null # train only this member, alone

layout:
  replicas: 1 # the number of replicas over all ranks; those of one rank are vectorised
  inputs:
    kind: none # which replicas see the same samples: all, consecutive, orthogonal or none
    size: null # replicas in each such group, for consecutive and orthogonal
  weights: [] # groups that share a shard of a weight, each as {name, kind, size}; all replicas share the other weights
  reduction: mean # mean or sum, of the gradients over all replicas and micro-batches
  iterations: 1 # updates in a step, each on train.batch_size samples
  outputs: final # the iterations whose losses are logged: all, final, their sum, or every Nth for a number N
  read_back: group # weights are saved one per group; replica also saves every replica's copy

script: # further keys, added with +script.NAME=VALUE, fill {NAME} in the command
  command: null # a command of yours, in place of the model, the data and the optimizer; the words after -- set it
  score: null # the score is the number that follows the last occurrence of this text in the script's output
  val_score: null # the text before a score on validation data, which then ranks a sweep's jobs and tunes a verdict's
  higher_is_better: false # true for a score such as an accuracy
  unquantize_after: null # the optimizer step after which the model computes without its low precision
  parallel: auto # how many scripts may run at a time; auto is one, unless the command has {output_dir}

sweep:
  max_jobs: 10000 # a larger sweep is refused
