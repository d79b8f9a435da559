"""Finding a model's weights, and loading them onto devices."""
