# For `sweep`: noise and precision, as in appendix A.3 of Jin et al. 2025.
flags:
  data.folds: none # The paper has one 8:2 split.
  model.standardize: false
  model.class_weight: null
models: [google/gemma-2b]
datasets: [stsa, sarcasm]
variants:
  32-bit: {data.dtype: float32}
  noise: {data.dtype: float32, data.noise: true}
  16-bit: {data.dtype: bfloat16}
  8-bit: {data.dtype: float16, data.quantization: int8}
