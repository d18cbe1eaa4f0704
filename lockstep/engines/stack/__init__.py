"""Many members in one vmapped step, and the fast paths for that on a CPU."""
