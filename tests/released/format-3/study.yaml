flags:
  data.cache_dir: cache
  data.group_column: city
  trainer.accelerator: cpu
models:
- {name: tiny, data.llm: llm}
datasets: [rows.csv]
variants:
  raw: {model.standardize: false}
  mean: {data.pooling: mean}
