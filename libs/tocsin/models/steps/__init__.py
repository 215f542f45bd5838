"""The step types of a workflow: one module for each, all listed in `registry`."""
