"""Turns the sources in lessons/ into notebooks."""
