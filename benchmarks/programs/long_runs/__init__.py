"""Sound runs of 2,000 steps or more whose loss is noisy, negative, rising or flat for long stretches."""
