name: group
weight: 1
