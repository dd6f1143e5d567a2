"""Every use of another library's private parts, each with the versions that need it."""
