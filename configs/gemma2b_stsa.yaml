# Gemma-2B on the STSA movie reviews. Gemma is gated: accept its terms and log in first.
data:
  llm: google/gemma-2b
  dataset: stsa
