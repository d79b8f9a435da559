"""`make bench`: every speed target, against the paper's way and the peers, in one run."""
