"""From a command line to a config that can be right. Nothing here imports torch."""
