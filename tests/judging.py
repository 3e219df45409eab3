from slotfuse.testing import TOLERANCE, assert_close, assert_identical

__all__ = ["TOLERANCE", "assert_close", "assert_identical"]
