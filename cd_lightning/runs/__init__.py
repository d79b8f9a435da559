"""One run: its plan, its training and scoring, its record, and that record's files and figure."""
