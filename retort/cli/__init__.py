"""What surrounds a job on the command line. Only this sets signal handlers, the environment and log levels."""
