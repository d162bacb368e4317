"""From a rule in ordinary torch to a `Program`: what it reads, the graph that it builds, and its formulas."""
