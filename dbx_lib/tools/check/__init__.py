"""`check`: reads all the data, and says whether training would fail or a score flatter."""
