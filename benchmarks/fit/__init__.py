"""The targets of `rmm-ext fit`: its peaks against published ones, and its own cost."""
