"""Every picture, table and spreadsheet that we write."""
