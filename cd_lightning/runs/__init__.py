"""What a run is on disk: its record, its files, its checkpoints and their migrations."""
