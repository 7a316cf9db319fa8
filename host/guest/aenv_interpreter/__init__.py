"""The server of the template code-interpreter-v1, which runs in the guest.

It speaks to E2B's code interpreter SDKs over HTTP, and to one Jupyter kernel for each
context. It starts before the template's snapshot is taken, so it learns which sandbox it
is in only as executions arrive.
"""
