"""`moe-mx fidelity`: runs that branch off one trunk."""
