"""All that Lockstep knows of the formats that earlier releases stored. Only `checkpoints` and `layers` import torch."""
