"""The clock, threads and sockets. The simulation replaces them, and nothing else."""
