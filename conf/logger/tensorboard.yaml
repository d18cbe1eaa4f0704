name: tensorboard # writes events to tensorboard/ in the run folder
