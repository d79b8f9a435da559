# Where can the subject's number be read, and where does the model use it?
data:
  dataset: agreement
  answers: auto
