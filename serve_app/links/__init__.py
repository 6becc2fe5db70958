"""How a caller reaches a model's replicas. It works over any `Transport`.

ReplicaSet ── Connection ── Channel ═══ socket, or actor calls ═══ Channel ── Session ── scheduler
(a version)   (a replica)                                                    (a caller)

A ReplicaSet has a Balancer, which chooses the connection, and PendingRequests for when it has none.
"""
