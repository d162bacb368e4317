"""The paths that are made of torch's own operators, and so run on any device."""
