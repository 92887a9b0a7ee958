"""Turns a trace's events into peaks, the lines that hold them, and a verdict."""
