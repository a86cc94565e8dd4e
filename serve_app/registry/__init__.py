"""Which models are served, and which of them have replicas. None of it knows Ray."""
