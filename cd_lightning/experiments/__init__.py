"""Work that is made of runs: a run in its own folder, predictions, sweeps and anchors."""
