"""How much memory training takes, and a check that needs a great deal of it."""
