"""From paths to files, and from files of any format to rows and their columns."""
