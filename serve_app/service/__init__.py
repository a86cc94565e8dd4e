"""One generation, end to end, for any protocol."""

from serve_app.service.generation import Generation
from serve_app.service.prepare import Service, check_ids

__all__ = ["Generation", "Service", "check_ids"]
