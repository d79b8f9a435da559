# From which layer does the model know whether it will name a city's country?
data:
  dataset: countries
  reference_column: answer
