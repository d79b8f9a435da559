"""What a run is: its plan, its states, its record, its checkpoints and their formats."""
