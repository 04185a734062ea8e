"""Dispatch and combine between ranks: who gets which token, and the all-to-alls that carry it."""
