# For `sweep`: the study of Jin et al. 2025 on one family of models, whose sizes span a factor of 12.
flags:
  data.dtype: bfloat16
  data.limit: 400
  data.folds: 5 # With so few rows, test on all of them.
  model.standardize: false
  model.class_weight: null
models: [HuggingFaceTB/SmolLM2-135M, HuggingFaceTB/SmolLM2-360M, HuggingFaceTB/SmolLM2-1.7B]
datasets:
  - cities
  - counterfact
  - stsa
  - sarcasm
  - strategyqa
  - {name: agreement, data.dataset: agreement, data.answers: auto}
