"""Scores what rmm_ext says about a job: its verdicts, its "would hold", and the error's time."""
