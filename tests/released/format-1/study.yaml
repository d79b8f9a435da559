flags:
  data.cache_dir: cache
  data.group_column: city
  trainer.accelerator: cpu
models: &id001
- name: tiny
  data.llm: llm
anchors: *id001
datasets:
- data.dataset: rows.csv
  answers:
  - 1=True
  - 0=False
