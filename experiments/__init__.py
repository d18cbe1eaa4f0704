"""The commands, and the way from a config to the objects that train."""
