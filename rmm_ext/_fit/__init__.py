"""`rmm-ext fit`: runs an unchanged job on simulated GPUs, and tells whether it fits a card.

The modules here run in the command's own process. `sandbox` keeps the job from doing harm, and
`job` runs inside the job's processes.
"""
