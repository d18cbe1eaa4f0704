"""Where a job runs: on which ranks, in which queue, and together with which others."""
