# For `sweep`: the study of Jin et al. 2025, at a size that two cores finish in about an hour.
flags:
  data.limit: 1000
  data.folds: 5 # With so few rows, test on all of them.
grids:
  - models: [HuggingFaceTB/SmolLM2-135M]
    datasets: [cities, common_claim, counterfact, stsa, sarcasm, hateeval, strategyqa, coinflip]
  - models: [HuggingFaceTB/SmolLM2-135M]
    datasets: [imdb]
    flags: {data.limit: 400}
  - models: [HuggingFaceTB/SmolLM2-360M-Instruct, openai-community/gpt2]
    datasets: [cities, counterfact, stsa, sarcasm, strategyqa]
  - models: [HuggingFaceTB/SmolLM2-135M]
    datasets: [stsa, sarcasm]
    flags: {data.limit: 200} # int8 takes a second for each row.
    variants:
      32-bit: {data.dtype: float32}
      noise: {data.dtype: float32, data.noise: true}
      16-bit: {data.dtype: bfloat16}
      8-bit: {data.dtype: float16, data.quantization: int8}
  - anchors: [HuggingFaceTB/SmolLM2-360M-Instruct]
    datasets: [cities, common_claim, counterfact, stsa, imdb, sarcasm, hateeval, strategyqa, coinflip]
    flags: {data.limit: 100}
