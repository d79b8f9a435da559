"""The probes: their weights, the fits of a run, and the solvers that train them."""
