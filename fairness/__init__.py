"""Counterfactuals, the fairness terms, and the audit of data by group."""
