"""All that Lockstep knows of the formats that earlier releases stored. Only `checkpoints` imports torch."""
