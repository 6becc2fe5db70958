"""How ingresses and replicas join the manager, and learn the routes from it."""
