"""Runs a handed-in notebook and its hidden tests in a fresh, limited process."""
