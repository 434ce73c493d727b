"""Exercises, their criteria, and running them against an answer."""
