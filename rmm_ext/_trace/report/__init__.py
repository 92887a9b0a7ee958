"""Shows the analysis of a job's traces, in the terminal and as a page."""
