# Later entries win, and the command line wins over all. Other defaults are in retort/config/schema.py.
defaults:
  - _self_
  - model: null
  - method: lora
  - fairness: none
  - teacher: null
  - recipe: null
