name: cuda
index: 0 # which of the visible devices; further ranks on a node take the next ones
python: null # the interpreter that has MS-AMP, for precision.backend=msamp
