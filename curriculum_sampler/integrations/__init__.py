"""Holds one package per training framework. Each imports its framework, so none is imported here."""
