"""From trained probes to the record of a run: scores, baselines, statistics and comparisons."""
