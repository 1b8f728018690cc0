"""One file for each route: its fields, the prompts that they ask for, and the shape of its reply."""
