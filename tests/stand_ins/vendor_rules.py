"""How a stand-in reports that our code broke one of its vendor's rules."""


class BrokenRule(AssertionError):
    """On real hardware, this would hang, crash or give wrong data."""


def require(holds, what):
    if not holds:
        raise BrokenRule(f"The vendor requires {what}.")
