"""Transfer: does a probe hold on other data? Each run's probes score each run's test rows."""
