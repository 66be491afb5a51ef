"""Named models: reading one from a checkpoint or an archive, and running it in a worker."""
