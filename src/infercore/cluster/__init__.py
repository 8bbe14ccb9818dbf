"""One model across several machines: the head node that plans and recovers, the nodes, and what lies between them."""

import os

__all__: list[str] = []

# gRPC reads this as it loads. Its errors reach us as exceptions, and it would also print every refused handshake.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
