"""Naming a device, asking it questions, and choosing a precision for it."""
