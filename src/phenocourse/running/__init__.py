"""Where and how a job runs: memory, workers, devices and checkpoints. It knows no model."""
