"""The probes: their tasks, their weights, and the solvers that train them."""
