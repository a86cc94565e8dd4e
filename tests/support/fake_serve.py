class FakeServe:
    """Serve's controller and actors, for the one deployment `model` of the application `app`."""

    def __init__(self):
        self.controller_calls = 0
        self.controller_error = None
        self.stats = {}  # by actor name; an exception is raised
        self.killed = []
        self.deploy()

    def deploy(self, *states, wanted=1, status="HEALTHY", message="", pid=None):
        """Have a replica in each state, with the actors r0, r1 and so on."""
        replicas = [
            {"actor_name": f"r{index}", "state": state, "pid": pid}
            for index, state in enumerate(states)
        ]
        deployment = {
            "status": status,
            "message": message,
            "target_num_replicas": wanted,
            "replicas": replicas,
        }
        self.applications = {"app": {"deployments": {"model": deployment}}}

    def serve_details(self):
        self.controller_calls += 1
        if self.controller_error:
            raise self.controller_error
        return {"applications": self.applications}

    async def replica_stats(self, actor_name, timeout_s):
        stats = self.stats.get(actor_name, {"id": actor_name})
        if isinstance(stats, Exception):
            raise stats
        return stats

    async def kill_replica(self, actor_name, timeout_s):
        if actor_name in self.killed:
            raise ValueError("there is no such actor")
        self.killed.append(actor_name)
