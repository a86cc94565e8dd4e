"""How a job finds a replica, and another if that one is lost. None of it knows Ray."""
