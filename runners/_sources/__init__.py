"""A source file with its options and headers, and the scans and rewrites of its text."""
