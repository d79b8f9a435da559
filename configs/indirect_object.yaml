# For `trace`: where does GPT-2 find who receives the gift, and which heads bring the name?
data:
  llm: gpt2
  dataset: indirect_object
  answers: auto
