"""Token files as datasets: of windows of one length, or of documents."""
