"""Replicas, with a rule for who shares data and a rule for who shares each weight."""
