flags:
  data.cache_dir: cache
  trainer.accelerator: cpu
models:
- {name: tiny, data.llm: llm}
datasets: [rows.csv]
variants:
  twins: {}
  sizes: {data.label_column: size}
  auc: {data.group_column: city, model.metric: auc}
  numbers: {data.task: regression, data.label_column: [length, noise]}
  edits: {data.group_column: city, data.answers: {"0": " of", "1": " in"}}
