"""One package for each tool, the code that they share, and the registry that selects one."""
