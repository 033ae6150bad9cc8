"""Sources: from thresholds and a count to that many ids."""
