"""Running a job: in this process, on ranks, or in a queue."""
