"""Searches for the cheapest policy within a quality budget."""
