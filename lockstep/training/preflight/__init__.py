"""Trying a training before it begins, so that nothing fails after the last step.

Each trial uses up a model of its own. It may refuse and estimate. It never decides what a step computes.
"""
