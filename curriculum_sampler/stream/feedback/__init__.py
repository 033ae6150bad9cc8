"""Feedback: what reports and set weights make of the plan."""
