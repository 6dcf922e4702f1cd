"""A sum of money as people read it."""


def dollars(usd: float | None) -> str:
    """To the cent, or more finely below a dollar, where one call's cost usually is."""
    if usd is None:
        return "unknown"
    if usd < 0:
        return f"-{dollars(-usd)}"
    if 0 < usd < 0.000001:
        return "<$0.000001"
    return f"${usd:,.2f}" if usd >= 1 or not usd else f"${usd:.{4 if usd >= 0.001 else 6}f}"
