"""A teacher's answers: asking for them, filtering them and choosing among them."""
