"""Every patch of torch, RMM or another library, in a file of its own.

Each file says why the patch is needed and which releases it was tried on. On a release that it does
not know, a patch leaves the library as it is.
"""
