"""Errors, file I/O, logging, signal handling and plug-in imports."""
