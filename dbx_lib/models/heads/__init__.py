"""A head is one file with its settings, and one entry of `models.settings.BuiltIn`."""
