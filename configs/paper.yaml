# For `sweep`: the nine models on the nine datasets of Jin et al. 2025.
flags:
  data.folds: none # The paper has one 8:2 split.
  data.group_column: none # The paper splits by row.
  model.standardize: false
  model.class_weight: null
models:
  - google/gemma-2b
  - google/gemma-7b
  - meta-llama/Llama-2-7b-chat-hf
  - meta-llama/Llama-2-13b-chat-hf
  - Qwen/Qwen1.5-0.5B
  - Qwen/Qwen1.5-1.8B
  - Qwen/Qwen1.5-4B
  - Qwen/Qwen1.5-7B
  - Qwen/Qwen1.5-14B
datasets: [cities, common_claim, counterfact, stsa, imdb, sarcasm, hateeval, strategyqa, coinflip]
