"""Programs with a switch for one everyday mistake, each group beside sound programs that resemble it."""
