"""How a caller reaches a model's replicas.

Link ── Connection ── Channel ═══ socket, or actor calls ═══ Channel ── Session ── scheduler
(a model)  (a replica)                                                  (a caller)
"""
