"""Convolutions, pooling and attention for a stack on a CPU, with vmap rules that are faster than torch's own.

Such a rule costs a few milliseconds of Python in each step, so a small operation is left to torch. `rewrites` is for
the calls that have no rule at all.
"""
