"""What each GPU's hardware can do."""

BLOCK_SCALED = ("sm_100", "sm_103", "sm_120", "sm_121", "gfx950")
FP8 = ("sm_89", "sm_90", *BLOCK_SCALED)
BF16 = ("sm_80", "sm_86", "sm_87", "gfx90a", "gfx942", *FP8)
TMA = ("sm_90", "sm_100", "sm_103", "sm_120", "sm_121")

# Our kernels have run on these. Elsewhere each is checked against the reference at first use.
PROVEN = ("sm_90", "cpu")
