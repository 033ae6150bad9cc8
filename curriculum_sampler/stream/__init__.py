"""The stream of batches: a Source gives ids, a Batcher deals them out, and the Cursor holds the position."""
