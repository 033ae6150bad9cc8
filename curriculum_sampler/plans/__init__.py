"""Says what each step should be like: its thresholds, its mix and its size. Nothing in here knows an id."""
