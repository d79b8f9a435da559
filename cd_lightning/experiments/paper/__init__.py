"""What only repeats the paper, Jin et al. 2025."""
