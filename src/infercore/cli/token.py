"""`infercore token`."""


def token() -> None:
    """Print a new secret for a cluster. Set INFERCORE_CLUSTER_TOKEN to it on every machine."""
    from infercore.cluster.net.trust import new_token

    print(new_token())
