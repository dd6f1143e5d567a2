"""The one description of a run, composed of each part's own settings."""
