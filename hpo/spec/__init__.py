"""The settings that every sweep has, whatever it tunes."""
