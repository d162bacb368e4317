"""A parameter's state: creating it, keeping it in line with the parameter, masters and packed moments."""
