"""What a worker derives from one version of the config, and what each caller sees of it."""
