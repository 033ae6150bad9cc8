"""The stream of batches: a position on it, the cursor that holds one, and looking ahead."""
