"""The ops and models as one would write them in PyTorch without slotfuse.

They follow the originals' formulations, and stand in for them where those are not at hand. Like
every contender, each is held to slotfuse's result before it is timed.
"""
