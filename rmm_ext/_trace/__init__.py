"""Traces of a job's GPU memory: recording them, reading them and reporting on them."""
