"""Watches any training code, and reports the silent mistakes that it saw."""
