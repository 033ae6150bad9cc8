"""The batcher of a token budget. It keeps ids, never batches.

A step masks the waiting ids that the plan shuts out, tops the list up, packs just itself, and charges each source for
what it has delivered.
"""
