"""How GPUs, cores, memory and replicas are divided, as functions of a config."""
