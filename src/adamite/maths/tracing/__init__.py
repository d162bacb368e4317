"""Turns a rule that is written in ordinary torch into a `Program`, from which kernels are generated.

The rule is called on stand-ins for its tensors, which record a graph. It is fused only if all that it
does is known to be pure. Anything else is an obstacle, and the rule then runs unfused, which is always right.

Read the modules in this order. Outside the package, `Rule` calls `trace` and the rest uses `Program`.

1. `program`: the result of a trace, and the guards that tell when it is out of date.
2. `trace`: the steps that make a program.
3. `graph`: the expression graph, and the Python functions that are generated from it.
4. `tracer`: the stand-ins that record the graph. `torch_ops` has its tables, and `branches` handles `if`.
   `matrices` has the shapes of values for rows and columns, and `sweeps` orders the loops that compute them.
5. `groups`: the stand-in for a parameter group, and the reader that takes a real group's numbers.
6. `sandbox`: the proxies for everything else that a user's rule can reach. `purity` lists what they let
   through, and `captured` remembers what was read.
7. `check`: the comparison of a new program with the unfused rule.

`first_state` stands apart. It uses the sandbox to find out which state tensors a rule makes.
"""
