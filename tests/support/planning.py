from serve_app.config import parse_config

ASLEEP = {"autoscaling": {"min_replicas": 0}}


def parsed(models):
    """Model configs with these keys, named m0, m1 and so on."""
    entries = [{"source": f"m{index}"} | model for index, model in enumerate(models)]
    return parse_config({"models": entries}).models
