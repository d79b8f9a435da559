# For `trace`: where does GPT-2 find who receives the gift, and which heads bring the name?
data:
  llm: gpt2
  dataset: indirect_object
  answers: auto
  test_size: 0.2  # Patches only these 20 pairs, and not all 100.
