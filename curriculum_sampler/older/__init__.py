"""What exists only to go on from an older format, in a module for each."""
