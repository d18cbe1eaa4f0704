defaults:
  - gpt_shakespeare
