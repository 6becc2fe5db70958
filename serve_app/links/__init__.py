"""How a caller reaches a model's replicas. It works over any `Transport`.

ReplicaSet ── Connection ── Stream ── Channel ═══ Channel ── Stream ── Session ── scheduler
(a version)   (a replica)       a socket, or actor calls               (a caller)

A ReplicaSet has a Balancer, which chooses the connection, and PendingRequests for when it has none.
Two processes have one Channel, on which a Multiplexer carries a Stream for each model.
"""
