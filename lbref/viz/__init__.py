"""Figures, tables and widgets, drawn from plain data."""
