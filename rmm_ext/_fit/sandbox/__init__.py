"""Runs a command so that it changes no file, reaches no other host and leaves nothing running.

This guards against a job's ordinary behaviour. It is not meant to hold a hostile program.
"""
