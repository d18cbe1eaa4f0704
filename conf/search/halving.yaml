name: halving # successive halving: the worst settings of the grid stop at each rung
rungs: 3 # times that settings are compared, at most: after 1/27, 1/9 and 1/3 of their length, with a factor of 3
factor: 3 # one setting in this many passes a rung, and then trains to this many times the length
