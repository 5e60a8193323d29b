name: paired
weight: 1
