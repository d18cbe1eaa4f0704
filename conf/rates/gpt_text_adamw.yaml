defaults:
  - gpt_shakespeare_adamw
