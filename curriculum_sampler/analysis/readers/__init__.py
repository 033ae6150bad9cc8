"""Finds files from paths, and reads rows and their columns from files of any format."""
