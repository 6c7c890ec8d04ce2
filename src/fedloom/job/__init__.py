"""The job file: validated data that names the parts of a run."""
