"""`check_scaling()`: whether settings that work at one size will still work wider or deeper."""
