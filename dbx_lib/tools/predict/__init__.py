"""`predict` and `embed`: one pipeline from pictures to a table."""
