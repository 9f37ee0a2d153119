"""Host drivers: they check input, batch it, make choices and give verdicts."""
