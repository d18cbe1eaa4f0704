name: cuda
index: 0 # which of the visible devices
