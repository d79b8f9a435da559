# Gemma-2B on the STSA movie reviews. Gemma is gated: accept its terms and log in first.
data:
  llm: google/gemma-2b
  dataset: stsa
  folds: none # The paper has one 8:2 split.
model: # The paper's probes read raw states, and weigh all rows alike.
  standardize: false
  class_weight: null
